"""What readers of array stores share: telling pictures from values, and reading pictures a few at a time."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from robopolicy.arrays import Pixels
from robopolicy.errors import UserError
from robopolicy_datasets.episode import Images, LazyFrames
from robopolicy_datasets.source import Recording, parsing

MAX_STEP_VALUES = 4096
"""An array with more values a step than this, unless it is a colour picture, is a depth map or the like."""
_BATCH_BYTES = 8 << 20
_BLOCK_ROWS = 4096  # Values are read for many episodes at once: one read of a zarr costs about a millisecond.
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")


class Array(Protocol):
    """An HDF5, zarr or numpy array, whose first axis is time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


class Arrays:
    """Named arrays of the file at `path`, from which episodes are cut."""

    def __init__(self, arrays: Mapping[str, Array], path: Path) -> None:
        self._path = path
        self.values: dict[str, Array] = {}
        self.cameras: dict[str, LazyFrames] = {}
        self.encoded: list[str] = []  # cameras stored as JPEG or PNG
        self.unread: list[str] = []
        for key, array in arrays.items():
            shape, kind = array.shape, array.dtype.kind
            if not shape:
                self.unread.append(key)
            elif _is_colour(array):
                scale = _pixel_scale(array) if kind == "f" else 1
                self.cameras[key] = LazyFrames(range(shape[0]), partial(_raw_frames, array, scale, key, path))
            elif _is_encoded(array):
                self.encoded.append(key)
                self.cameras[key] = LazyFrames(range(shape[0]), partial(_decoded_frames, array, key, path))
            elif 0 < np.prod(shape[1:]) <= MAX_STEP_VALUES and (kind in "biuf" or _is_text(array)):
                self.values[key] = array
            else:
                self.unread.append(key)

    def recording(self, name: str, rows: slice = slice(None), **fields: Any) -> Recording:
        values = {key: _plain(np.asarray(array[rows])) for key, array in self.values.items()}
        cameras: dict[str, Images] = {key: frames[rows] for key, frames in self.cameras.items()}
        return Recording(name=name, values=values, cameras=cameras, unread=self.unread, **fields)

    def cut(self, episodes: Sequence[tuple[int, int]]) -> Iterator[Recording]:
        """Yield a recording for each (start, stop) of rows, which ascend."""
        rows, block = range(0), None
        for index, (start, stop) in enumerate(episodes):
            if block is None or stop > rows.stop:
                rows = range(start, max(stop, start + _BLOCK_ROWS))
                with parsing(self._path):
                    block = self.recording("", slice(rows.start, rows.stop))
            part = slice(start - rows.start, stop - rows.start)
            values = {key: array[part] for key, array in block.values.items()}
            cameras = {key: frames[part] for key, frames in block.cameras.items()}
            yield replace(block, name=f"episode {index}", values=values, cameras=cameras)

    def keep_steps(self, steps: int) -> None:
        """Leave out values that are not one a step, such as an episode's initial state."""
        optional = (key for key in self.values if not re.match("obs|action|reward|done|terminal", key))
        others = [key for key in optional if self.values[key].shape[0] != steps]
        self.values = {key: array for key, array in self.values.items() if key not in others}
        self.unread += others


def _is_colour(array: Array) -> bool:
    if len(array.shape) != 4 or array.dtype.kind not in "uif":
        return False
    first, middle, last = array.shape[1:]
    sides = (first, middle) if last in (3, 4) else (middle, last) if first == 3 else None
    return sides is not None and (array.dtype == np.uint8 or min(sides) >= 8)


def _is_encoded(array: Array) -> bool:
    holds_bytes = array.dtype.kind in "OSV" if len(array.shape) == 1 else array.dtype == np.uint8
    return holds_bytes and len(array.shape) <= 2 and array.shape[0] > 0 and is_image(array[0:1][0])


def is_image(data: Any) -> bool:
    return isinstance(data, bytes | np.ndarray | np.void) and bytes(data).startswith(_IMAGE_MAGIC)


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "SUTO" and all(isinstance(item, str | bytes) for item in np.ravel(array[0:1]))


def _plain(values: NDArray[Any]) -> NDArray[Any]:
    """Text as str, and numbers in types that parquet and torch both have."""
    if values.dtype.kind in "SOT":
        text = [item.decode() if isinstance(item, bytes) else item for item in values.ravel().tolist()]
        return np.array(text, str).reshape(values.shape)
    return values.astype(np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("="), copy=False)


def _batches(array: Array, rows: range) -> Iterator[NDArray[Any]]:
    """Read a few megabytes at a time, in whole chunks of the store where those are small enough."""
    row_bytes = int(np.prod(array.shape[1:])) * array.dtype.itemsize if array.dtype.kind != "O" else 1 << 18
    size = max(_BATCH_BYTES // row_bytes, 1)
    chunk = (getattr(array, "chunks", None) or (1,))[0]
    size = size // chunk * chunk or min(chunk, 8 * size)
    for start in range(rows.start // size * size, rows.stop, size):
        yield np.asarray(array[max(start, rows.start) : min(start + size, rows.stop)])


def _pixel_scale(array: Array) -> int:
    """255 where floats run from 0 to 1, and 1 where they run to 255. The first frame that can tell decides."""
    for batch in _batches(array, range(array.shape[0])):
        if batch.max() > 1.001:
            return 1
        if ((batch > 0) & (batch < 1)).any():
            break
    return 255


def _raw_frames(array: Array, scale: int, key: str, path: Path, rows: range) -> Iterator[Pixels]:
    with parsing(path):
        for batch in _batches(array, rows):
            if batch.dtype != np.uint8:
                batch = np.rint(batch * scale if scale != 1 else batch)
                if not (batch.min() >= 0 and batch.max() <= 255):
                    raise UserError(f"'{key}' has pixels outside 0..{255 // scale}. Leave it out with --drop {key}.")
                batch = batch.astype(np.uint8)
            yield from batch[..., :3] if batch.shape[3] in (3, 4) else batch.transpose(0, 2, 3, 1)


def _decoded_frames(array: Array, key: str, path: Path, rows: range) -> Iterator[Pixels]:
    with parsing(path):
        for batch in _batches(array, rows):
            yield from (decode_image(bytes(data), key) for data in batch)


def decode_image(data: bytes, key: str) -> Pixels:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB) if data else None
    if image is None:
        raise ValueError(f"a frame of '{key}' is not a whole JPEG or PNG image")
    return np.asarray(image, np.uint8)


def natural_order[T](items: Iterable[T]) -> list[T]:
    """Sorted as people number things: demo_2 comes before demo_10."""

    def key(item: T) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(item)))]

    return sorted(items, key=key)


def files_starting_with(magic: bytes, path: Path, suffixes: Sequence[str] = (), depth: int = 2) -> list[Path]:
    """`path` itself, or the files up to `depth` levels below it, that begin with `magic`.

    In a folder, a file with one of `suffixes` counts too: an episode that was emptied must not vanish unnoticed.
    """
    below = (file for level in range(1, depth + 1) for file in path.glob("/".join(["[!.]*"] * level)))
    found = []
    for file in filter(Path.is_file, below if path.is_dir() else [path]):
        with file.open("rb") as stream:
            if stream.read(len(magic)) == magic or (file != path and file.suffix in suffixes):
                found.append(file)
    return natural_order(found)
