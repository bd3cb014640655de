"""HDF5 files with data/demo_N groups: robomimic, MimicGen, LIBERO, Isaac Lab and raw robosuite."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from robopolicy.errors import UserError
from robopolicy.spec import Spec
from robopolicy_datasets.episode import on_last_step
from robopolicy_datasets.keymap import Gripper, KeyMap
from robopolicy_datasets.readers.arrays import Arrays, natural_order
from robopolicy_datasets.readers.hdf5 import (
    arrays_in,
    hdf5_files,
    json_attribute,
    open_hdf5,
    stored_here,
    text_attribute,
    top_level_names,
)
from robopolicy_datasets.source import Recording, Request, Source, parsing

PLACEHOLDER = "placeholder"  # An attribute of arrays that `--to robomimic` had to fill with zeros.
_ROBOSUITE = 1  # robomimic's number for this kind of environment
_SPLITS = ("train", "valid", "val", "test")


class _Header(msgspec.Struct):
    """What one file says of itself. `shapes` are those of a step of its first demo."""

    kind: str
    environment: dict[str, Any]
    version: str
    fps: float | None
    shapes: dict[str, tuple[int, ...]]
    masks: dict[str, list[str]]
    demos: int


def recognises(path: Path) -> bool:
    return "data" in top_level_names(path)


def read(path: Path, request: Request) -> Source:
    files = hdf5_files(path)
    headers = {file: _header(file) for file in files}
    first = headers[files[0]]
    for file, header in headers.items():
        if header.fps != first.fps:
            raise UserError(f"{files[0]} runs at {first.fps} fps and {file} at {header.fps}. Convert them apart.")
        if header.version != first.version and not request.mix_versions:
            raise UserError(
                f"{files[0]} was recorded with simulator version {first.version or 'unknown'} and {file} with "
                f"{header.version or 'unknown'}, and versions order some observations differently under one key. "
                "Convert them apart, or pass --mix-versions."
            )
    filled = [header for header in headers.values() if header.shapes]
    # Each of LIBERO's scenes has simulator state of its own size.
    uneven = [key for key in ("states",) if len({header.shapes.get(key) for header in filled}) > 1]
    notes = [f"'{key}' differs in size between the files, and is left out." for key in uneven]
    with parsing(files[0]):
        keys, names = _format_keys(open_hdf5(files[0]), first, notes)
    return Source(
        format=f"{first.kind} HDF5",
        recordings=(recording for file in files for recording in _recordings(file, headers[file], len(files) > 1)),
        count=sum(header.demos for header in headers.values()),
        fps=first.fps,
        keys=KeyMap(drop=tuple(uneven)).over(keys),
        names=names,
        facts={
            file.name: {"version": header.version, "environment": header.environment, "masks": header.masks}
            for file, header in headers.items()
        },
        notes=notes,
    )


def _demos(file: h5py.File) -> Iterator[tuple[str, h5py.Group]]:
    data = file.get("data")
    if not isinstance(data, h5py.Group):
        raise UserError(f"{file.filename} has no data/demo_N groups, as a robomimic file does.")
    return ((name, demo) for name in natural_order(data) if isinstance(demo := data[name], h5py.Group))


def _header(path: Path) -> _Header:
    with parsing(path):
        file = open_hdf5(path)
        arrays = next(filter(None, (arrays_in(demo) for _, demo in _demos(file))), {})
        data = file["data"]
        environment = json_attribute(data, "env_args") or {"env_name": text_attribute(data, "env")}
        if "env_info" in data.attrs and "env_kwargs" not in environment:
            environment |= {"type": _ROBOSUITE, "env_kwargs": json_attribute(data, "env_info")}
        fps = environment.get("env_kwargs", {}).get("control_freq")
        if "dt" in (simulation := environment.get("sim_args", {})):
            fps = 1 / (simulation["dt"] * simulation["decimation"])
        marks = {
            "LIBERO": "problem_info" in data.attrs,
            "an Isaac Lab": any(key.startswith(("initial_state/", "states/")) for key in arrays),
            "a raw robosuite": "states" in arrays and not any(key.startswith("obs") for key in arrays),
            "a MimicGen": any(key.startswith("datagen_info/") for key in arrays),
            "a robomimic": True,
        }
        return _Header(
            kind=next(kind for kind, found in marks.items() if found),
            environment=environment,
            version=str(environment.get("env_version") or text_attribute(data, "repository_version")),
            fps=float(fps) if fps else None,
            shapes={key: array.shape[1:] for key, array in arrays.items()},
            masks={
                name: np.asarray(stored_here(mask)[()], "S").astype(str).tolist()
                for name, mask in file.get("mask", {}).items()
            },
            demos=len(data),
        )


def _format_keys(file: h5py.File, header: _Header, notes: list[str]) -> tuple[KeyMap, dict[str, tuple[str, ...]]]:
    keys: dict[str, Any] = {"sim_state": "states"} if "states" in header.shapes else {}
    if header.environment.get("type") == _ROBOSUITE:
        keys["gripper"] = Gripper(closed=1, open=-1)
    if header.kind == "a raw robosuite":
        notes.append("This file has no observations, so the state is the simulator's own, which no real arm can see.")
    if header.kind == "LIBERO":
        keys["action_shift"] = int(_observes_after_acting(file))
        if text_attribute(file["data"], "macros_image_convention") == "opengl":
            keys["upside_down"] = tuple(key for key in header.shapes if key.endswith("_rgb"))
    names = {}
    if ours := json_attribute(file["data"], "robopolicy"):
        spec = msgspec.convert(ours["spec"], Spec)
        keys |= {"units": spec.units, "action_mode": spec.action_mode}
        names = {"obs/state": spec.state, "actions": spec.action, "states": spec.sim_state}
    return KeyMap(**keys), names


def _observes_after_acting(file: h5py.File) -> bool:
    """LIBERO's own script stores the observation that followed each action; other copies of its data do not.

    Row i of `states` is always the simulator before action i, with the arm's joints after the time, so it can tell.
    """
    arrays = arrays_in(next(_demos(file))[1])
    if not {"states", "obs/joint_states"} <= set(arrays):
        return False
    seen = arrays["obs/joint_states"][()]
    actual = arrays["states"][:, 1 : 1 + seen.shape[1]]
    if len(seen) < 2 or actual.shape != seen.shape:
        return False
    return bool(np.median(abs(seen[:-1] - actual[1:]).sum(1)) < 0.25 * np.median(abs(seen - actual).sum(1)))


def _recordings(path: Path, header: _Header, several_files: bool) -> Iterator[Recording]:
    splits = {demo: split for split in _SPLITS for demo in header.masks.get(split, ())}
    with parsing(path):
        file = open_hdf5(path)
        instruction = json_attribute(file["data"], "problem_info").get("language_instruction", "")
        for name, demo in _demos(file):
            stored = arrays_in(demo)
            for key in ("rewards", "dones"):
                if key in stored and PLACEHOLDER in stored[key].attrs:
                    del stored[key]
            arrays = Arrays(stored, path)
            steps = next((array.shape[0] for key, array in arrays.values.items() if key.startswith("action")), None)
            if steps is not None:
                arrays.keep_steps(steps)
            if steps and "success" in demo.attrs:
                arrays.values.setdefault("success", on_last_step(bool(demo.attrs["success"]), steps))
            meta = json_attribute(demo, "ep_meta")
            yield arrays.recording(
                f"{path.name}/{name}" if several_files else name,
                task=meta.get("lang_by_step") or meta.get("lang") or "".join(instruction).strip('"'),
                split=splits.get(name, "unlisted" if splits else "train"),
            )
