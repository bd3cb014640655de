"""One episode, as every reader yields it and every writer takes it. Here T is the episode's number of steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from robopolicy.arrays import Bools, Floats, Pixels

IMAGE_PREFIX = "observation.images."


@dataclass(frozen=True)
class LazyFrames:
    """A camera's frames, left in their source until they are iterated, so that no episode has to fit in memory.

    Attributes:
        rows: which of the source's frames these are.
        read: yields the (height, width, 3) frames for a range of rows. It may be called from any thread.
    """

    rows: range
    read: Callable[[range], Iterator[Pixels]]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Pixels]:
        return self.read(self.rows)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, rows=self.rows[part])


@dataclass(frozen=True)
class VideoFrames(LazyFrames):
    """Frames of a video file, which can be copied without encoding them again. `rows` count from its first frame."""

    path: Path


type Images = Pixels | LazyFrames


def on_last_step(flag: bool, steps: int) -> Bools:
    return np.asarray((np.arange(steps) == steps - 1) & flag)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """Row i holds what was observed before action i, and the reward and flags that followed it.

    A field that is None is not recorded, and gets no column.

    Attributes:
        task: the instruction, or one for each step.
        terminated: the task itself ended. One bool stands for the last step.
        truncated: the recording was cut short, as by a time limit. One bool stands for the last step.
        extras: other numbers or text, (T, ...), by column name.
        split: such as "train" or "val".
        name: what the source calls this episode.
    """

    state: Floats  # (T, S)
    action: Floats  # (T, A)
    task: str | Sequence[str]
    images: Mapping[str, Images] = field(default_factory=dict)  # by camera name, (T, height, width, 3)
    reward: Floats | None = None  # (T,)
    success: Bools | None = None  # (T,)
    terminated: bool | Bools | None = None
    truncated: bool | Bools | None = None
    sim_state: Floats | None = None  # (T, P)
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    split: str = "train"
    name: str = ""

    def __len__(self) -> int:
        return len(self.action)

    def __getitem__(self, steps: slice) -> Self:
        """The same episode with only these steps. An ending given as one bool stays on the last step."""
        arrays: dict[str, Any] = {
            name: value[steps] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        arrays["task"] = self.task if isinstance(self.task, str) else self.task[steps]
        return replace(
            self,
            **arrays,
            images={camera: frames[steps] for camera, frames in self.images.items()},
            extras={name: values[steps] for name, values in self.extras.items()},
        )

    def columns(self) -> dict[str, NDArray[Any]]:
        """A copy of the values under LeRobot's names, each (T, ...), with single values as (T, 1)."""
        columns: dict[str, NDArray[Any]] = {"action": np.array(self.action, np.float32)}
        if self.state.size:
            columns["observation.state"] = np.array(self.state, np.float32)
        if self.reward is not None:
            columns["next.reward"] = np.array(self.reward, np.float32)
        flags = {"next.success": self.success, "next.done": self.terminated, "next.truncated": self.truncated}
        for name, flag in flags.items():
            if flag is not None:
                columns[name] = np.array(flag, bool) if np.ndim(flag) else on_last_step(bool(flag), len(self))
        if self.sim_state is not None:
            columns["sim_state"] = np.array(self.sim_state)
        columns |= {name: np.array(values) for name, values in self.extras.items()}
        return {name: values[:, None] if values.ndim == 1 else values for name, values in columns.items()}
