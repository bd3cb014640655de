"""What `refine` and `distill` share: the data that they learn from, and a run that Ctrl-C ends well."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from robopolicy.cli.signals import on_termination
from robopolicy.frames import Frames
from robopolicy.progress import note
from robopolicy.spec import Spec, require_match
from robopolicy.training.refinement import Course
from robopolicy.training.run import Run, open_run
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


@contextmanager
def interruptible_run(
    out: Path,
    asked: dict[str, Any],
    course: Course,
    resume: bool,
    wandb: str | None,
    unstated: Mapping[str, Any] = {},
) -> Iterator[Run]:
    """The first Ctrl-C only stops the course, and is raised once the block has saved a policy. A second is at once."""

    def react() -> None:
        if course.stop.is_set():
            raise KeyboardInterrupt
        course.stop.set()

    names = ("minutes", "checks", "check_episodes", "look_every", "seed")
    asked = (
        asked | {name: getattr(course, name) for name in names} | {"data": [each.fingerprint() for each in course.data]}
    )
    with on_termination(react), open_run(out, asked, resume, wandb, unstated) as run:
        yield run
    if course.stop.is_set():
        note(f"The best policy so far is in {out}. Repeat the command with --resume to go on.")
        raise KeyboardInterrupt
