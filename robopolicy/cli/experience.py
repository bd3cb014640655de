"""What `refine` and `distill` share: a base, the data that it learns from, and a run that Ctrl-C ends well."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from robopolicy.cli.signals import on_termination
from robopolicy.errors import UserError
from robopolicy.frames import Frames
from robopolicy.progress import note
from robopolicy.spec import Spec, require_match
from robopolicy.training.recorded import successes
from robopolicy_datasets.cache import load_frames


def load_experience(paths: Sequence[Path | str], spec: Spec, label: str) -> list[Frames]:
    """Every episode, with the cameras of a policy."""
    data = []
    for path in paths:
        size = max(spec.cameras.values(), default=(1, 1))
        data.append(frames := load_frames(Path(path), cameras=list(spec.cameras), image_size=size))
        require_match(spec, label, frames.spec, str(path))
        require_match(msgspec.structs.replace(data[0].spec, sim_state=()), str(paths[0]), frames.spec, str(path))
        if frames.success is None:
            note(f"{path} records no outcomes, so each of its episodes is taken to succeed as it ends.")
        elif not frames.success.any():
            note(f"Warning: every episode in {path} is marked as a failure. `robopolicy data label` changes that.")
    return data


def require_a_success(data: Sequence[Frames]) -> None:
    if not any(successes(frames).any() for frames in data):
        raise UserError("No episode in --data succeeded, so there is nothing to learn. See `robopolicy data label`.")


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, and is raised when the block has ended. A second is raised at once."""
    stop = threading.Event()

    def react() -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with on_termination(react):
        yield stop
    if stop.is_set():
        raise KeyboardInterrupt
