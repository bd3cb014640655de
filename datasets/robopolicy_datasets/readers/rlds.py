"""RLDS datasets as TFDS stores them: features.json, dataset_info.json and TFRecord shards, one episode a record."""

import json
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robopolicy.errors import UserError
from robopolicy_datasets.keymap import KeyMap
from robopolicy_datasets.readers.arrays import Arrays, natural_order
from robopolicy_datasets.source import Recording, Request, Source, parsing

_STEPS = "steps/"


def _versions(path: Path) -> list[Path]:
    """TFDS keeps a dataset in NAME/VERSION or NAME/CONFIG/VERSION."""
    return [file.parent for depth in range(4) for file in sorted(path.glob("*/" * depth + "features.json"))]


def recognises(path: Path) -> bool:
    return bool(_versions(path)) or ".tfrecord" in path.name


def read(path: Path, request: Request) -> Source:
    folders = _versions(path)
    if not folders:
        raise UserError(f"{path} needs the features.json that describes it. Give the folder that holds both.")
    if len(folders) > 1:
        raise UserError(f"{path} holds several RLDS datasets ({folders[0]}, {folders[1]}). Convert one at a time.")
    folder = folders[0]
    with parsing(folder / "features.json"):
        features = dict(sorted(_leaves(json.loads((folder / "features.json").read_bytes()), "")))
    if not any(key.startswith(_STEPS) for key in features):
        raise UserError(f"{folder} is a TFDS dataset without 'steps', so it is not RLDS.")
    shards: list[tuple[str, Path, int]] = []
    with parsing(folder / "dataset_info.json"):
        info = json.loads((folder / "dataset_info.json").read_bytes())
        if info.get("fileFormat", "tfrecord") != "tfrecord":
            raise UserError(f"{folder} is stored as {info['fileFormat']}, and only tfrecord shards are read.")
        for split in sorted(info["splits"], key=lambda split: split["name"] != "train"):
            files = natural_order(file for file in folder.iterdir() if f"-{split['name']}.tfrecord" in file.name)
            if len(files) != len(lengths := split["shardLengths"]):
                raise UserError(
                    f"{folder} has {len(files)} of the {len(lengths)} shards of its split '{split['name']}'. "
                    "Copy or download the dataset again."
                )
            shards += [(split["name"], file, int(length)) for file, length in zip(files, lengths, strict=True)]
    return Source(
        format="an RLDS dataset",
        recordings=_recordings(shards, features),
        count=sum(length for _, _, length in shards),
        keys=KeyMap(drop=("is_first",)),
        facts={key: info.get(key) for key in ("name", "version", "citation")},
    )


def _leaves(feature: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each tensor, image and text under the key that records hold it by."""
    if "featuresDict" in feature:
        for name, child in feature["featuresDict"].get("features", {}).items():
            yield from _leaves(child, f"{key}/{name}" if key else name)
    elif "sequence" in feature:
        yield from _leaves(feature["sequence"]["feature"], key)
    else:
        yield key, feature


@cache
def _example_type() -> Any:
    """tf.train.Example, declared here because the packages that ship it load TensorFlow or torch."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("value", many, field.TYPE_BYTES)],
        "Floats": [("value", many, field.TYPE_FLOAT)],
        "Ints": [("value", many, field.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("ints", one, "Ints")],
        "Entry": [("key", one, field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("entries", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in messages.items():
        declared = file.message_type.add(name=message)
        for number, (name, label, kind) in enumerate(fields, 1):
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            declared.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _records(path: Path) -> Iterator[bytes]:
    """A record is its length and its data, each followed by a masked CRC-32C."""
    import google_crc32c

    def checked(size: int) -> bytes:
        data, stored = file.read(size), file.read(4)
        crc = google_crc32c.value(data)
        if stored != struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF):
            raise ValueError("it is cut short" if len(stored) < 4 else "a record fails its checksum")
        return data

    with path.open("rb") as file:
        while file.peek(1):
            yield checked(int.from_bytes(checked(8), "little"))


def _recordings(shards: list[tuple[str, Path, int]], features: dict[str, Any]) -> Iterator[Recording]:
    from google.protobuf.message import DecodeError

    for split, path, length in shards:
        with parsing(path, DecodeError):
            count = 0
            for count, record in enumerate(_records(path), 1):
                stored = {entry.key: entry.value for entry in _example_type().FromString(record).features.entries}
                yield _episode(stored, features, path, f"{path.name} record {count - 1}", split)
            if count < length:
                raise ValueError(f"it holds {count} of its {length} episodes")


def _episode(stored: dict[str, Any], features: dict[str, Any], path: Path, name: str, split: str) -> Recording:
    found = {key: _array(stored[key], feature) for key, feature in features.items() if key in stored}
    columns = {key.removeprefix(_STEPS): array for key, array in found.items() if key.startswith(_STEPS)}
    steps = next((len(array) for key, array in columns.items() if key.startswith(("action", "is_"))), 0)
    if "is_last" in columns and "is_terminal" in columns:
        columns["truncated"] = columns.pop("is_last").astype(bool) & ~columns["is_terminal"].astype(bool)
    for key, array in found.items():
        if not key.startswith(_STEPS) and len(array) == 1:  # Said once for the whole episode.
            columns[key] = np.repeat(array, steps, axis=0)
            if key.endswith("/success"):
                columns[key][:-1] = 0
    arrays = Arrays(columns, path)
    arrays.keep_steps(steps)
    arrays.unread += [key.removeprefix(_STEPS) for key in features if key not in found]
    if depth := [key for key in arrays.encoded if not _is_colour(features.get(_STEPS + key, {}))]:
        arrays.cameras = {key: frames for key, frames in arrays.cameras.items() if key not in depth}
        arrays.unread += depth
    return arrays.recording(name, split=split)


def _is_colour(feature: dict[str, Any]) -> bool:
    image = feature.get("image", {})
    return image.get("dtype") == "uint8" and int(image.get("shape", {}).get("dimensions", [3])[-1]) >= 3


def _array(stored: Any, feature: dict[str, Any]) -> NDArray[Any]:
    """One feature of an episode, as (steps, ...). Images and text stay as bytes."""
    tensor = feature.get("tensor", {})
    dtype = tensor.get("dtype", "int64" if "classLabel" in feature else "string")
    shape = [int(size) for size in tensor.get("shape", {}).get("dimensions", [])]
    if dtype == "string":
        return np.array(list(stored.bytes.value), object)
    if tensor.get("encoding", "none") != "none":
        parts = map(zlib.decompress, stored.bytes.value) if tensor["encoding"] == "zlib" else stored.bytes.value
        values = np.frombuffer(b"".join(parts), dtype)
    else:
        values = np.array(stored.floats.value or stored.ints.value).astype(dtype)
    # A size of -1 varies from step to step, which no column can hold.
    return values[:0, None][:, :0] if -1 in shape else values.reshape(-1, *shape)
