"""Metrics: always a local log of JSON lines, and Weights & Biases as well on request."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from robopolicy.errors import import_extra
from robopolicy.progress import note

_LOG = "log.jsonl"


class Tracker:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any], wandb_project: str | None) -> None:
        self._wandb = None
        if wandb_project:
            wandb = import_extra("wandb", "wandb")
            try:
                self._wandb = wandb.init(
                    project=wandb_project, id=run_id, name=folder.name, dir=folder, config=settings, resume="allow"
                )
            except wandb.Error as error:
                note(f"Warning: wandb could not start, so only the local log is kept: {error}")
        self._path = folder / _LOG
        self._path.touch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(error_type is not None))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode({"step": step, **metrics}) + b"\n")
        if self._wandb:
            self._wandb.log(dict(metrics), step=step)

    def size(self) -> int:
        return self._path.stat().st_size

    def rewind(self, size: int) -> None:
        """Drop what was logged after a checkpoint, since those steps are about to be taken again."""
        os.truncate(self._path, min(size, self.size()))


def read_log(folder: Path) -> list[dict[str, float]]:
    return msgspec.json.Decoder().decode_lines((folder / _LOG).read_bytes())
