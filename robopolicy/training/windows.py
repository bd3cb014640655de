"""Training samples: a short history and the action chunk that followed, cut from one or more datasets."""

import msgspec
import numpy as np

from robopolicy.arrays import Floats, Ints, Pixels
from robopolicy.contracts import Observation
from robopolicy.frames import Frames

_STATISTICS_ROWS = 50_000


class Windows:
    """A window never leaves its episode: the first frame repeats before it, and the last action after it."""

    def __init__(self, datasets: list[Frames], history: int, horizon: int) -> None:
        """The datasets' specs must match."""
        self.spec = msgspec.structs.replace(datasets[0].spec, sim_state=())
        self._datasets = datasets
        self._past, self._future = np.arange(1 - history, 1), np.arange(horizon)
        self._state = np.concatenate([frames.state for frames in datasets])
        self._action = np.concatenate([frames.action for frames in datasets])
        self._offsets = np.cumsum([0, *(len(frames.state) for frames in datasets)])
        ends = [frames.episode_ends + offset for frames, offset in zip(datasets, self._offsets, strict=False)]
        self._bounds = np.concatenate([[0], *ends])

    def __len__(self) -> int:
        return len(self._state)

    def for_statistics(self) -> tuple[Floats, Floats]:
        """States (B, T, S) and chunks (B, H, A) of evenly spaced rows: all of them, unless there are very many."""
        past, future = self._rows(np.linspace(0, len(self) - 1, min(len(self), _STATISTICS_ROWS)).round().astype(int))
        return self._state[past], self._action[future]

    def batch(self, random: np.random.Generator, size: int, shift: int = 0) -> tuple[Observation, Floats]:
        """Random observations, with images moved by up to `shift` pixels, and their chunks (B, H, A)."""
        past, future = self._rows(np.sort(random.integers(len(self), size=size)))
        images = {camera: _shifted(self._images(camera, past), random, shift) for camera in self.spec.cameras}
        return Observation(self._state[past], images), self._action[future]

    def _rows(self, now: Ints) -> tuple[Ints, Ints]:
        episode = np.searchsorted(self._bounds, now, side="right")
        first, last = self._bounds[episode - 1, None], self._bounds[episode, None] - 1
        return np.maximum(now[:, None] + self._past, first), np.minimum(now[:, None] + self._future, last)

    def _images(self, camera: str, rows: Ints) -> Pixels:
        """`rows` (B, T) are in dataset order."""
        parts = np.split(rows, np.searchsorted(rows[:, -1], self._offsets[1:-1]))
        frames = [
            dataset.images[camera][part.ravel() - offset]
            for dataset, part, offset in zip(self._datasets, parts, self._offsets, strict=False)
            if len(part)
        ]
        return np.concatenate(frames).reshape(*rows.shape, *self.spec.cameras[camera], 3)


def _shifted(images: Pixels, random: np.random.Generator, most: int) -> Pixels:
    if not most:
        return images
    height, width = images.shape[2:4]
    padded = np.pad(images, ((0, 0), (0, 0), (most, most), (most, most), (0, 0)), mode="edge")
    corners = random.integers(2 * most + 1, size=(len(images), 2))
    return np.stack([frames[:, y : y + height, x : x + width] for frames, (y, x) in zip(padded, corners, strict=True)])
