"""What the HDF5 readers share. A file that takes any of its content from another file is refused."""

import json
from pathlib import Path
from typing import Any

import h5py

from robopolicy.errors import UserError
from robopolicy_datasets.readers.arrays import files_starting_with, natural_order
from robopolicy_datasets.source import parsing

_MAX_DEPTH = 16
_MAX_ARRAYS = 10_000  # in one episode


def hdf5_files(path: Path) -> list[Path]:
    return files_starting_with(b"\x89HDF\r\n\x1a\n", path, (".hdf5", ".h5"))


def top_level_names(path: Path) -> list[str]:
    """The names at the top of the first HDF5 file at or in `path`, if there is one. No link is followed."""
    for first in hdf5_files(path)[:1]:
        with parsing(first), h5py.File(first, "r", locking=False) as file:
            return natural_order(file)
    return []


def open_hdf5(path: Path) -> h5py.File:
    """The file closes when the last array read from it is dropped, since frames are read later, by other threads."""
    file = h5py.File(path, "r", locking=False)
    inside = (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
    if link := file.id.links.visit(lambda name, info: None if info.type in inside else name, info=True):
        raise _outside(path, link.decode(errors="replace"))
    return file


def _outside(path: Path | str, name: str) -> UserError:
    return UserError(
        f"'{name}' in {path} takes its content from another file, which is never opened. "
        "Copy that content into the file itself, as `h5copy -f ext` or h5repack does."
    )


def stored_here(array: h5py.Dataset) -> h5py.Dataset:
    if array.is_virtual or array.external:
        raise _outside(array.file.filename, array.name)
    return array


def arrays_in(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Every array below `group`, by its path from there."""
    arrays: dict[str, h5py.Dataset] = {}
    groups = [("", group)]
    for prefix, parent in groups:
        if prefix.count("/") > _MAX_DEPTH or len(arrays) + len(groups) > _MAX_ARRAYS:
            raise ValueError(f"the groups under {group.name} hold each other, or too much")
        for name in parent:
            item = parent[name]
            if isinstance(item, h5py.Group):
                groups.append((f"{prefix}{name}/", item))
            elif isinstance(item, h5py.Dataset):
                arrays[prefix + name] = stored_here(item)
    return {key: arrays[key] for key in natural_order(arrays)}


def text_attribute(item: h5py.HLObject, *names: str) -> str:
    """The first of these attributes that `item` has."""
    value = next((item.attrs[name] for name in names if name in item.attrs), "")
    return value.decode() if isinstance(value, bytes) else str(value)


def json_attribute(item: h5py.HLObject, name: str) -> dict[str, Any]:
    return dict(json.loads(text_attribute(item, name) or "{}"))
