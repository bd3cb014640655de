"""Flat D4RL: HDF5 arrays with every episode end to end, cut at `terminals` and `timeouts`."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from robopolicy.errors import UserError
from robopolicy_datasets.readers.arrays import Arrays
from robopolicy_datasets.readers.hdf5 import arrays_in, hdf5_files, open_hdf5, top_level_names
from robopolicy_datasets.source import Request, Source, parsing


def recognises(path: Path) -> bool:
    return {"actions", "observations", "terminals"} <= set(top_level_names(path))


def read(path: Path, request: Request) -> Source:
    path, *others = hdf5_files(path)
    if others:
        raise UserError(f"{path} and {others[0]} are separate D4RL datasets. Convert one file at a time.")
    with parsing(path):
        stored = {key: array for key, array in arrays_in(open_hdf5(path)).items() if not key.startswith("metadata/")}
        arrays, steps = Arrays(stored, path), len(stored["actions"])
        arrays.keep_steps(steps)
        flags = [stored[key][()].reshape(steps) for key in ("terminals", "timeouts") if key in stored]
    ends = np.union1d(np.flatnonzero(np.any(flags, axis=0)) + 1, [steps])
    episodes = list(pairwise([0, *ends.tolist()]))
    return Source(format="D4RL HDF5", recordings=arrays.cut(episodes), count=len(episodes))
