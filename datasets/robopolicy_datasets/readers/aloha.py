"""ALOHA and ACT: one HDF5 file an episode, with action, observations/qpos and raw or JPEG frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from robopolicy.errors import UserError
from robopolicy_datasets.keymap import KeyMap
from robopolicy_datasets.readers.arrays import Arrays
from robopolicy_datasets.readers.hdf5 import arrays_in, hdf5_files, open_hdf5, text_attribute, top_level_names
from robopolicy_datasets.source import Recording, Request, Source, parsing


def recognises(path: Path) -> bool:
    return {"action", "observations"} <= set(top_level_names(path))


def read(path: Path, request: Request) -> Source:
    files = hdf5_files(path)
    with parsing(files[0]):
        first = open_hdf5(files[0])
        arrays = Arrays(arrays_in(first), files[0])
        fps = float(text_attribute(first, "fps", "frame_rate") or 0)
        keys: dict[str, Any] = {"action": ("action", "base_action")} if "base_action" in arrays.values else {}
        # ALOHA's recorder hands RGB frames to OpenCV's JPEG encoder, which takes them for BGR.
        if first.attrs.get("compress") or "compress_len" in first:
            keys["bgr"] = tuple(arrays.encoded)
    return Source(
        format="ALOHA HDF5", recordings=_recordings(files), count=len(files), fps=fps or None, keys=KeyMap(**keys)
    )


def _recordings(files: list[Path]) -> Iterator[Recording]:
    for path in files:
        with parsing(path):
            file = open_hdf5(path)
            stored = arrays_in(file)
            if "action" not in stored:
                raise UserError(f"{path} has no 'action' array, as an ALOHA episode does. Move it out of the folder.")
            stored.pop("compress_len", None)  # The decoder finds each JPEG's end itself.
            arrays = Arrays(stored, path)
            arrays.keep_steps(len(stored["action"]))
            task = text_attribute(file, "language_instruction", "instruction", "task")
            yield arrays.recording(path.name, task=task)
