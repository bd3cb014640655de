"""The table of tasks. A task's module is imported only when it is made."""

from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import NamedTuple

from robopolicy.contracts import Policy, Task
from robopolicy.errors import UserError, look_up
from robopolicy.spec import ImageSize


class Entry(NamedTuple):
    task: str  # "module:class", built from num_envs, cameras and threads; its CAMERAS are the default sizes
    summary: str
    method: str  # the RL method that refines it best
    expert: str | None = None  # "module:class", built from the task's spec


TASKS = {
    "so101-pick-place": Entry(
        "robopolicy_sims.so101.pick_place:PickPlace",
        "An SO-101 puts a 25 mm cube on a marked spot, within 12 mm.",
        method="residual",
        expert="robopolicy_sims.so101.expert:PickPlaceExpert",
    ),
    "pusht": Entry(
        "robopolicy_sims.pusht:PushT",
        "A round pusher slides a T onto its outline, to 95% overlap (gym-pusht; needs the extra 'pusht').",
        method="best-of-n",
    ),
}


def make_task(
    name: str, num_envs: int, cameras: Mapping[str, ImageSize] | Iterable[str] | None = None, threads: int = 0
) -> Task:
    """`cameras` are names, or sizes by name; None means all that the task has. `threads` of 0 means every core."""
    task = resolve_name(look_up("task", name, TASKS).task)
    sizes = {
        camera: look_up(f"{name} camera", camera, task.CAMERAS)
        for camera in (task.CAMERAS if cameras is None else cameras)
    }
    return task(num_envs, dict(cameras) if isinstance(cameras, Mapping) else sizes, threads)  # type: ignore[no-any-return]


def make_expert(name: str) -> Policy:
    expert = look_up("task", name, TASKS).expert
    if expert is None:
        raise UserError(f"The task '{name}' has no scripted expert. Give a run or a bundle as the policy.")
    return resolve_name(expert)(make_task(name, 1, cameras=()).spec)  # type: ignore[no-any-return]
