"""A virtual arm's cameras as Motion JPEG streams on loopback, as a network camera gives them."""

import contextlib
import itertools
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

from robopolicy.local_page import serving
from robopolicy_sims.so101.virtual_arm import VirtualArm

_JPEG = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
_NOISE_PATTERNS = 4


@contextlib.contextmanager
def streaming(arm: VirtualArm) -> Iterator[dict[str, str]]:
    """Yields each camera's address."""

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            name = self.path[1:]
            if name not in arm.images:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            # As a sensor's noise does, this makes each frame differ from the last.
            noises = np.random.default_rng(0).integers(-2, 3, (_NOISE_PATTERNS, *arm.images[name].shape), np.int16)
            with contextlib.suppress(ConnectionError):
                for noise in itertools.cycle(noises):
                    with arm.new_frame:
                        if not arm.new_frame.wait(timeout=5):
                            return
                    jpeg = cv2.imencode(".jpg", cv2.add(arm.images[name][..., ::-1], noise, dtype=cv2.CV_8U), _JPEG)[1]
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(head.encode() + jpeg.tobytes() + b"\r\n")

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, serving(server):
        yield {name: f"http://127.0.0.1:{server.server_port}/{name}" for name in arm.images}
