"""Runs one of our policies a step at a time, as LeRobot asks, through the same executor as everywhere else."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from robopolicy.contracts import Observation, all_ids
from robopolicy.errors import look_up
from robopolicy.executor import ActionQueue, History
from robopolicy.lerobot_policy.configuration_robopolicy import RobopolicyConfig, loaded
from robopolicy.reflex import plan_of


class RobopolicyPolicy(PreTrainedPolicy):  # type: ignore[misc]
    config_class, name = RobopolicyConfig, "robopolicy"

    def __init__(self, config: RobopolicyConfig, **_: object) -> None:
        super().__init__(config)
        self._actor = [loaded(config.pretrained_path)]  # in a list, so that LeRobot cannot move it to its own device
        self.device_marker = torch.nn.Parameter(torch.zeros(()), requires_grad=False)  # LeRobot looks for one.
        self.reset()

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: Path | str, *, config: RobopolicyConfig, **_: object) -> Self:
        return cls(config)

    def reset(self) -> None:
        self._executor: tuple[History, ActionQueue] | None = None

    def select_action(self, batch: dict[str, Any], **_: object) -> Tensor:
        (actor,), frame = self._actor, self._frame(batch)
        ids = all_ids(len(frame))
        if self._executor is None:
            self._executor = (
                History(actor.spec, actor.timing, len(ids)),
                ActionQueue(actor.timing, len(actor.spec.action), len(ids)),
            )
            self._executor[0].start(ids, np.random.default_rng().integers(2**62, size=len(ids)), frame)
        history, queue = self._executor
        history.record(ids, frame)
        if queue.step[0] % actor.timing.execute == 0:
            seen = replace(history.observation(ids, queue.step.astype(np.int64)), instruction=frame.instruction)
            chunks, reflex = plan_of(actor, seen)
            queue.use(reflex)
            queue.submit(ids, chunks)
        return torch.from_numpy(queue.next_actions(ids, state=frame.state[:, -1]))

    def predict_action_chunk(self, batch: dict[str, Any], **_: object) -> Tensor:
        return torch.from_numpy(self._actor[0].sample(self._frame(batch))[:, 0])

    def forward(self, batch: dict[str, Any]) -> None:
        self.config.get_optimizer_preset()  # which refuses

    def get_optim_params(self) -> None:
        self.config.get_optimizer_preset()

    def _frame(self, batch: dict[str, Any]) -> Observation:
        spec, images = self._actor[0].spec, {}
        for name in spec.cameras:
            pixels = look_up("camera", f"observation.images.{name}", batch).movedim(1, 3)
            pixels = (255 * pixels).round() if pixels.is_floating_point() else pixels
            images[name] = pixels.byte().contiguous().cpu().numpy()[:, None]
        state, task = batch["observation.state"].float().cpu().numpy()[:, None], batch.get("task")
        told = spec.needs_instruction and task and all([task] if isinstance(task, str) else task)
        return Observation(
            state, images, instruction=np.broadcast_to(np.asarray(task, object), len(state)) if told else None
        )
