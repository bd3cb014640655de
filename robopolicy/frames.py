"""A dataset as training sees it: flat arrays with one row a control step."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from robopolicy.arrays import Bools, Floats, Ints, Pixels
from robopolicy.spec import Spec


class ImageRows(Protocol):
    """One camera's frames at training size. A memory-mapped array is one."""

    def __getitem__(self, rows: Ints, /) -> Pixels:
        """Frames for a one-dimensional array of row numbers, as (len(rows), height, width, 3)."""


@dataclass(frozen=True)
class Frames:
    """Row i holds what was observed before action i. `spec` describes exactly the arrays here."""

    spec: Spec
    state: Floats  # (rows, S), float32
    action: Floats  # (rows, A), float32
    images: dict[str, ImageRows]
    episode_ends: Ints  # (episodes,), one past each episode's last row
    sim_state: Floats | None = None  # (rows, P), float32
    instruction: np.ndarray | None = None  # (rows,) of text
    success: Bools | None = None  # (rows,), after each action; None where outcomes are not recorded
    images_key: str = ""  # the same for a copy of these images, and different for any others

    def fingerprint(self) -> str:
        """Tells a resumed run whether its data is the same, wherever that has been moved."""
        digest = hashlib.sha256(self.state.tobytes() + self.action.tobytes()).hexdigest()[:12]
        return f"{len(self.episode_ends)} episodes, {len(self.state)} frames, {digest}"
