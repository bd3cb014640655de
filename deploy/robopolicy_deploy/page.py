"""The operator's page. It listens on loopback, always wants its token, and can stop the arm but not start it."""

import contextlib
import hmac
import secrets
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import cv2
import msgspec

from robopolicy.errors import UserError
from robopolicy_deploy.ctl import serving
from robopolicy_deploy.daemon import Daemon

_BUTTONS = ("/stop", "/success", "/failure")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'; frame-ancestors 'none'",
}


@contextlib.contextmanager
def page(daemon: Daemon, port: int) -> Iterator[str]:
    """Yields its address, with the token. A `port` of 0 takes any that is free."""
    try:
        server = _Server(("127.0.0.1", port), _Handler)
    except (OSError, OverflowError) as error:
        raise UserError(f"The page cannot use port {port} ({error}). Choose another --page-port.") from error
    server.daemon, server.token = daemon, secrets.token_urlsafe(24)
    with server, serving(server):
        yield f"http://127.0.0.1:{server.server_port}/?token={server.token}"


class _Server(ThreadingHTTPServer):
    daemon: Daemon
    token: str

    def handle_error(self, *_: object) -> None:
        """A closed tab is no event."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        address, daemon = urlsplit(self.path), self.server.daemon
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        # Only the page itself takes the token from its address: a header is something that no link or form can send.
        if not self._admit(query.get("token") if address.path == "/" else self.headers["X-Token"]):
            return
        if address.path == "/":
            self._send(HTTPStatus.OK, "text/html; charset=utf-8", Path(__file__).with_suffix(".html").read_bytes())
        elif address.path == "/status":
            self._command("status")
        elif address.path == "/camera" and (image := daemon.images().get(query.get("name", ""))) is not None:
            self._send(HTTPStatus.OK, "image/jpeg", cv2.imencode(".jpg", image[..., ::-1])[1].tobytes())
        else:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", b"There is no such page.")

    def do_POST(self) -> None:
        if not self._admit(self.headers["X-Token"]):
            return
        if self.path in _BUTTONS:
            self._command(self.path[1:])
        else:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", b"There is no such button.")

    def log_message(self, *_: object) -> None:
        """Requests hold the token."""

    def _admit(self, token: str | None) -> bool:
        host = self.headers["Host"] or ""  # Any port, since it may be forwarded by ssh.
        admitted = (
            host.partition(":")[0] in ("127.0.0.1", "localhost")
            and self.headers["Origin"] in (None, f"http://{host}")
            and hmac.compare_digest((token or "").encode(), self.server.token.encode())
        )
        if not admitted:
            self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Open the address that `robopolicy ctl status` shows.")
        return admitted

    def _command(self, name: str) -> None:
        daemon = self.server.daemon
        try:
            status = daemon.command(name)
        except UserError as error:
            self._send(HTTPStatus.CONFLICT, "text/plain; charset=utf-8", str(error).encode())
            return
        trace = daemon.timings.trace.copy()
        shown = {
            "status": status,
            "cameras": [*trace[-1].reading.images, *status.camera_age_ms],
            "measured": [tick.reading.state.round(3).tolist() for tick in trace],
            "goals": [None if tick.goal is None else tick.goal.round(3).tolist() for tick in trace],
            "lateness_ms": [round(1000 * tick.lateness, 2) for tick in trace],
        }
        self._send(HTTPStatus.OK, "application/json", msgspec.json.encode(shown))

    def _send(self, code: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(code)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
