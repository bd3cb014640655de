"""A run's folder: what was asked for, the log, and a checkpoint from which it can go on."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import msgspec
import torch
from torch import Tensor, nn

from robopolicy.contracts import Observation
from robopolicy.errors import UserError
from robopolicy.files import read_versioned, require_unused, write_json
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.compute import keep_freed_memory
from robopolicy.policy.method import with_prefix
from robopolicy.policy.saving import load_tensors, save_policy, save_tensors
from robopolicy.training.tracking import Tracker

_VERSION = 1
CHECKPOINT_SECONDS = 30.0


class _Request(msgspec.Struct):
    format_version: int
    id: str
    settings: dict[str, Any]


class Run:
    def __init__(self, folder: Path, tracker: Tracker) -> None:
        self.folder, self.tracker = folder, tracker
        self._checkpoint = folder / "checkpoint.safetensors"

    def save(self, model: nn.Module, optimizer: torch.optim.Optimizer, loop_state: dict[str, Tensor]) -> None:
        """Write everything that the next step depends on as one file, so that its parts can never disagree."""
        tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        tensors |= {f"loop.{name}": value for name, value in loop_state.items()}
        tensors |= {"random.cpu": torch.get_rng_state(), "log_bytes": torch.tensor(self.tracker.size())}
        if torch.cuda.is_available():
            tensors["random.cuda"] = torch.cuda.get_rng_state()
        save_tensors(tensors, self._checkpoint)

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        """Go back to the checkpoint and return the loop's own state, which is empty if there is none yet."""
        if not self._checkpoint.exists():
            self.tracker.rewind(0)
            return {}
        tensors = load_tensors(self._checkpoint)
        model.load_state_dict(with_prefix(tensors, "model."))
        moments: dict[int, dict[str, Tensor]] = {}
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for key, value in with_prefix(tensors, "optimizer.").items():
            index, name = key.split(".")
            if value.ndim:  # A fused optimizer pairs values by their place in memory, and files keep no layout.
                value = torch.empty_like(weights[int(index)]).copy_(value)
            moments.setdefault(int(index), {})[name] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        torch.set_rng_state(tensors["random.cpu"])
        if torch.cuda.is_available() and "random.cuda" in tensors:
            torch.cuda.set_rng_state(tensors["random.cuda"])
        self.tracker.rewind(int(tensors["log_bytes"]))
        return with_prefix(tensors, "loop.")

    def finish(self, policy: SteerablePolicy, seen: Observation) -> None:
        save_policy(policy, seen, self.folder)
        self._checkpoint.unlink(missing_ok=True)


def require_startable(folder: Path, resume: bool) -> None:
    """Refuse, before any slow work, a folder in which `open_run` could not start."""
    unfinished = (folder / "run.json").is_file() and not (folder / "policy.json").exists()
    if not unfinished:
        require_unused(folder)
    elif not resume:
        require_unused(folder, "It holds an unfinished run: add --resume to continue it, or choose another path.")


@contextmanager
def open_run(folder: Path, settings: dict[str, Any], resume: bool, wandb_project: str | None) -> Iterator[Run]:
    """Start a run, or with `resume` continue an unfinished one that was started with the same `settings`."""
    require_startable(folder, resume)
    keep_freed_memory()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "run.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another process is writing to {folder}. Wait for it, or choose another path.") from error
    try:
        request = _Request(_VERSION, secrets.token_hex(8), msgspec.json.decode(msgspec.json.encode(settings)))
        if (folder / "run.json").exists():
            request = _same_request(folder, request)
        else:
            write_json(folder / "run.json", request)
        with Tracker(folder, request.id, request.settings, wandb_project) as tracker:
            yield Run(folder, tracker)
    finally:
        lock.release()


def _same_request(folder: Path, asked: _Request) -> _Request:
    earlier = read_versioned(folder / "run.json", _Request, _VERSION)
    changes = [
        f"{name} was {earlier.settings.get(name)} and is now {value}"
        for name, value in asked.settings.items()
        if earlier.settings.get(name) != value
    ]
    if changes:
        raise UserError(f"Cannot resume {folder}: {'; '.join(changes)}. Repeat the first command, or use a new --out.")
    return earlier
