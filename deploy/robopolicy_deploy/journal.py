"""What the daemon tells the outside: structured logs, and signs of life for systemd."""

import contextlib
import os
import socket
import sys
from datetime import UTC, datetime

import msgspec

from robopolicy.progress import note


def log(event: str, message: str, **fields: object) -> None:
    """One line of JSON on standard error, or just the message on a terminal."""
    with contextlib.suppress(OSError):  # A closed log must not stop the arm's supervision.
        if sys.stderr.isatty():
            note(message)
        else:
            line = {"time": datetime.now(UTC), "event": event, "message": message, **fields}
            print(msgspec.json.encode(line).decode(), file=sys.stderr, flush=True)


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier, contextlib.suppress(OSError):
            notifier.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
