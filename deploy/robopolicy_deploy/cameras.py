"""Cameras, each read by its own thread, which keeps only the newest frame and knows how old it is."""

import os
import re
import threading
import time
from pathlib import Path

import cv2
import numpy as np

from robopolicy.arrays import Pixels
from robopolicy.errors import UserError
from robopolicy.spec import ImageSize

AGE_LIMIT, FROZEN_LIMIT = 0.25, 0.5  # seconds
_OPEN_SECONDS, _REOPEN_SECONDS = 5.0, 1.0


class Camera:
    """`source` is a device's number or path, a stream's URL or a video file, and may end in `@WIDTHxHEIGHT`."""

    def __init__(self, name: str, source: str, allow_frozen: bool = False) -> None:
        self.name, self.frames = name, 0
        parts = re.fullmatch(r"(.*?)(?:@(\d{2,4})x(\d{2,4}))?", source, re.DOTALL)
        assert parts is not None
        self._source, self._asked = parts[1], (int(parts[3]), int(parts[2])) if parts[2] else None
        self._allow_frozen = allow_frozen
        self._newest: Pixels | None = None  # BGR, as OpenCV gives it
        self._seen_at = self._changed_at = 0.0
        self._tried, self._closed = threading.Event(), threading.Event()
        self._reader = threading.Thread(target=self._read_all, daemon=True)
        self._reader.start()

    def wait_until_open(self) -> ImageSize:
        self._tried.wait(2 * _OPEN_SECONDS)
        if self._newest is None:
            where = re.sub(r"//[^/]*@", "//", self._source)  # A stream's URL may hold a password.
            raise UserError(
                f"Camera '{self.name}' gives no image from {where}. `lerobot-find-cameras` lists the cameras."
            )
        rows, columns = self._newest.shape[:2]
        if self._asked not in (None, (rows, columns)):
            raise UserError(f"Camera '{self.name}' gives {columns}x{rows}, and not the size that was asked for.")
        return rows, columns

    def frame(self) -> Pixels:
        assert self._newest is not None
        return cv2.cvtColor(self._newest, cv2.COLOR_BGR2RGB)  # type: ignore[return-value]

    def age(self) -> float:
        return time.monotonic() - self._seen_at

    def problem(self) -> str | None:
        if self.age() > AGE_LIMIT:
            return f"Camera '{self.name}' has given no image for over {AGE_LIMIT} s."
        # A real sensor's noise makes every frame differ.
        if not self._allow_frozen and self._seen_at - self._changed_at > FROZEN_LIMIT:
            return f"Camera '{self.name}' repeats one image. For a simulator's camera, pass --allow-frozen-cameras."
        return None

    def close(self) -> None:
        self._closed.set()
        self._reader.join(2 * _REOPEN_SECONDS)  # OpenCV aborts the process if it exits in the middle of a read.

    def _read_all(self) -> None:
        while not self._closed.is_set():
            capture = self._open()
            # A file has no clock of its own.
            period = 1 / (capture.get(cv2.CAP_PROP_FPS) or 30) if Path(self._source).is_file() else 0.0
            while not self._closed.is_set() and (frame := capture.read()[1]) is not None:
                self._keep(frame)  # type: ignore[arg-type]
                self._closed.wait(period)
            capture.release()
            self._tried.set()
            self._closed.wait(_REOPEN_SECONDS)

    def _open(self) -> cv2.VideoCapture:
        # Their warnings repeat on every attempt, and would put a stream's password in the log.
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        if "://" in self._source:
            # Otherwise FFmpeg studies a live stream for seconds, and then hands out its frames late.
            os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", "probesize;32|analyzeduration;1|fflags;nobuffer")
            settings = {
                cv2.CAP_PROP_OPEN_TIMEOUT_MSEC: int(1000 * _OPEN_SECONDS),
                cv2.CAP_PROP_READ_TIMEOUT_MSEC: int(1000 * _REOPEN_SECONDS),
                cv2.CAP_PROP_N_THREADS: 1,  # Each further thread holds a frame back.
            }
            return cv2.VideoCapture(self._source, cv2.CAP_FFMPEG, [part for pair in settings.items() for part in pair])
        capture = cv2.VideoCapture(int(self._source)) if self._source.isdecimal() else cv2.VideoCapture(self._source)
        if self._asked:
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, self._asked[0])
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, self._asked[1])
        return capture

    def _keep(self, frame: Pixels) -> None:
        before, now = self._newest, time.monotonic()
        if before is not None and frame.shape != before.shape:  # Another camera has taken this one's place.
            return
        if before is None or not np.array_equal(frame, before):
            self._changed_at = now
        self._newest, self._seen_at, self.frames = frame, now, self.frames + 1
        self._tried.set()
