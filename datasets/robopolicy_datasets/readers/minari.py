"""Minari datasets, stored as HDF5, Arrow or parquet."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from robopolicy.errors import UserError
from robopolicy_datasets.readers.arrays import Array, Arrays, natural_order
from robopolicy_datasets.readers.hdf5 import arrays_in, hdf5_files, open_hdf5, top_level_names
from robopolicy_datasets.source import Recording, Request, Source, parsing


def _data_folder(path: Path) -> Path:
    return path / "data" if (path / "data/metadata.json").exists() else path if path.is_dir() else path.parent


def recognises(path: Path) -> bool:
    folder = _data_folder(path)
    as_tables = path.is_dir() and (folder / "metadata.json").exists() and any(folder.glob("0/part-0.*"))
    return as_tables or any(name.startswith("episode_") for name in top_level_names(path))


def read(path: Path, request: Request) -> Source:
    folder, files = _data_folder(path), hdf5_files(path)
    if len(files) > 1:
        raise UserError(f"{files[0]} and {files[1]} are separate Minari files. Convert one at a time.")
    with parsing(folder / "metadata.json"):
        described = (folder / "metadata.json").exists()
        metadata = dict(json.loads((folder / "metadata.json").read_bytes())) if described else {}
        spaces = {key: json.loads(metadata.get(f"{key[:-1]}_space", "{}")) for key in ("observations", "actions")}
    episodes = _hdf5_episodes(files[0]) if files else _table_episodes(folder, spaces)
    return Source(
        format="a Minari dataset",
        recordings=episodes,
        count=metadata.get("total_episodes") or len(top_level_names(path)),
        facts={key: metadata[key] for key in ("dataset_id", "env_spec", "minari_version") if key in metadata},
    )


def _hdf5_episodes(path: Path) -> Iterator[Recording]:
    with parsing(path):
        file = open_hdf5(path)
        for name in natural_order(file):
            yield _recording(name, arrays_in(file[name]), path, padded=False)


def _table_episodes(folder: Path, spaces: dict[str, Any]) -> Iterator[Recording]:
    for episode in natural_order(child for child in folder.iterdir() if child.name.isdigit()):
        with parsing(episode):
            parts = natural_order(episode.glob("part-*"))
            table = pa.concat_tables(
                pq.read_table(part) if part.suffix == ".parquet" else pa.ipc.open_file(part).read_all()
                for part in parts
            )
            arrays: dict[str, Array] = {}
            for key in table.column_names:
                arrays |= _unpacked(key, table[key].combine_chunks(), spaces.get(key, {}))
            yield _recording(f"episode_{episode.name}", arrays, episode, padded=True)


def _unpacked(key: str, column: pa.Array, space: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    """Tables hold each step flattened, and the space has its shape."""
    if pa.types.is_struct(column.type):
        spaces = space.get("subspaces", {})
        spaces = spaces if isinstance(spaces, dict) else {str(index): item for index, item in enumerate(spaces)}
        for field in column.type:
            yield from _unpacked(f"{key}/{field.name}", column.field(field.name), spaces.get(field.name, {}))
    elif pa.types.is_fixed_size_list(column.type):
        yield key, column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *space.get("shape", [-1]))
    else:
        yield key, column.to_numpy(zero_copy_only=False)


def _recording(name: str, stored: Mapping[str, Array], path: Path, padded: bool) -> Recording:
    """Minari keeps one more observation than actions; tables pad the other columns to match."""
    steps = stored["rewards"].shape[0] - padded
    whole = Arrays(stored, path).recording(name)
    values = {}
    for key, array in whole.values.items():
        # The first of steps + 1 infos came with the reset; the others followed an action, as a reward does.
        values[key] = array[-steps:] if key.startswith("infos/") and steps else array[:steps]
        if key.startswith("observations") and len(array) > steps:
            values[f"next_{key}"] = array[1:]  # So that the last observation is kept.
    return replace(whole, values=values, cameras={key: frames[:steps] for key, frames in whole.cameras.items()})
