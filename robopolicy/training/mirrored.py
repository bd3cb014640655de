"""Two copies of a task that differ only in their looks, stepped together."""

from dataclasses import replace

import msgspec

from robopolicy.arrays import Floats, Ints, Pixels
from robopolicy.contracts import Observation, Step, Task


class Mirrored:
    """It is `task`, with the cameras of `mirror` besides, under names that begin with `prefix`."""

    def __init__(self, task: Task, mirror: Task | None, prefix: str) -> None:
        self._tasks, self._prefix = [task, *filter(None, [mirror])], prefix
        more = {prefix + name: size for name, size in self._tasks[-1].spec.cameras.items()}
        self.spec = msgspec.structs.replace(task.spec, cameras=task.spec.cameras | more)
        self.instruction, self.num_envs, self.max_steps = task.instruction, task.num_envs, task.max_steps
        self.action_limits = task.action_limits

    def reset(self, ids: Ints, seeds: Ints) -> None:
        for task in self._tasks:
            task.reset(ids, seeds)

    def step(self, ids: Ints, actions: Floats) -> Step:
        first, *_ = (task.step(ids, actions) for task in self._tasks)
        return first

    def observe(self, ids: Ints, images: bool = True) -> Observation:
        frames = [task.observe(ids, images) for task in self._tasks]
        more = {self._prefix + name: pixels for name, pixels in frames[-1].images.items()}
        return replace(frames[0], images=frames[0].images | more)

    def render(self, ids: Ints) -> Pixels:
        return self._tasks[0].render(ids)
