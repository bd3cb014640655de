"""What a reader returns: a source's episodes under the source's own keys, and what it says about them."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robopolicy.errors import UserError
from robopolicy_datasets.dataset import reading
from robopolicy_datasets.episode import Images
from robopolicy_datasets.keymap import KeyMap

RATE_TOLERANCE = 0.03
"""Two rates count as the same within this share."""


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One episode before its keys are mapped.

    Attributes:
        values: numbers or text, each (steps, ...).
        task: the instruction, where it is not among the values.
        unread: keys that a LeRobot dataset is no place for, such as depth maps.
    """

    name: str
    values: dict[str, NDArray[Any]]
    cameras: dict[str, Images] = field(default_factory=dict)
    task: str | Sequence[str] = ""
    split: str = "train"
    unread: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Source:
    """An opened source.

    Attributes:
        format: its name for people.
        recordings: read once, in order.
        count: how many recordings to expect, for the progress bar.
        fps: the rate that it declares.
        measured_fps: the rate that its capture times show.
        keys: what the format itself settles of the mapping.
        names: of each key's dimensions.
        tasks: instructions that must keep their numbers.
        facts: kept in the dataset as provenance.
        notes: for the user. A reader may add to them until its last recording.
        keeps_keys: other columns keep their names, as in a dataset that already follows LeRobot's.
    """

    format: str
    recordings: Iterable[Recording]
    count: int
    fps: float | None = None
    measured_fps: float | None = None
    keys: KeyMap = field(default_factory=KeyMap)
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tasks: Sequence[str] = ()
    robot_type: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    keeps_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for. The flags are those of `robopolicy data convert`."""

    keys: KeyMap = field(default_factory=KeyMap)
    skip_missing_videos: bool = False
    mix_versions: bool = False
    fill_missing_chunks: bool = False


@contextmanager
def parsing(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """`reading`, for format libraries: they also report damage in other ways, and as `errors` of their own."""
    errors += (RuntimeError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error)
    with reading(path):
        try:
            yield
        except UserError:
            raise
        except errors as error:
            raise ValueError(str(error) or type(error).__name__) from error


def measured_rate(times: NDArray[Any]) -> float | None:
    """Steps a second in one episode's capture times, which are in seconds."""
    span = float(times.flat[-1] - times.flat[0]) if len(times) > 1 else 0.0
    return (len(times) - 1) / span if span > 0 else None


def common_rate(episode_times: Iterable[NDArray[Any]]) -> float | None:
    """The rate that more than half of the episodes were captured at, if there is one."""
    rates = np.array([rate for rate in map(measured_rate, episode_times) if rate])
    median = float(np.median(rates)) if len(rates) else 0.0
    return median if median and np.mean(abs(rates / median - 1) <= RATE_TOLERANCE) > 0.5 else None
