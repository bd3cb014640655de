"""Large arrays that are computed once, kept in the user's cache and memory-mapped."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from robopolicy.files import atomic_path, cache_folder
from robopolicy.progress import note

_SPARE_BYTES = 1 << 30  # The cache leaves this much of the disk for checkpoints.


def cached_array(
    name: str, shape: tuple[int, ...], kind: DTypeLike, write: Callable[[Path], None], label: str
) -> np.ndarray | None:
    """The array whose raw bytes `write` puts in a file, or None if the disk cannot spare the room."""
    file, needed = cache_folder() / name, math.prod(shape) * np.dtype(kind).itemsize
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):  # A second run on the same data waits, then shares the file.
        if not file.exists() or file.stat().st_size != needed:
            for abandoned in file.parent.glob(f".{file.stem}.*"):
                abandoned.unlink()
            if needed > shutil.disk_usage(file.parent).free - _SPARE_BYTES:
                note(
                    f"{label} need {needed / 1e9:.1f} GB, which {file.parent} cannot spare, so they are computed as "
                    "training draws them. That is slower; set ROBOPOLICY_CACHE to a larger disk."
                )
                return None
            with atomic_path(file) as scratch:
                write(scratch)
    return np.asarray(np.memmap(file, kind, "r", shape=shape))
