"""What a check reports."""

from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from robopolicy.arrays import Bools

REWRITE = "`robopolicy data repair DATASET OUT` writes a copy whose metadata is made from the rows."
DROP = "`robopolicy data clean DATASET OUT --drop EPISODE...` writes a copy without these episodes."


class Place(msgspec.Struct, frozen=True):
    episode: int
    frames: tuple[int, int] | None = None  # first and last, counted from the episode's start


class Finding(msgspec.Struct, frozen=True):
    """A fault spoils training; a warning is worth knowing. With no `places`, it concerns the whole dataset."""

    kind: str
    message: str
    fix: str
    places: tuple[Place, ...] = ()
    severity: Literal["fault", "warning"] = "fault"


def places_where(episode: int, marked: Bools) -> tuple[Place, ...]:
    """One place for each run of marked frames."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    return tuple(Place(episode, (start, stop - 1)) for start, stop in edges.tolist())


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join findings that differ only in their places, and put faults first."""
    places: dict[Finding, list[Place]] = {}
    for finding in findings:
        places.setdefault(msgspec.structs.replace(finding, places=()), []).extend(finding.places)
    joined = [msgspec.structs.replace(finding, places=tuple(found)) for finding, found in places.items()]
    return sorted(joined, key=lambda finding: finding.severity)
