"""DAgger (arXiv 1011.0686), for `distill`: a student acts, and learns what its teacher would have done there.

It learns from the most recent frames, and not from all that it ever saw.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, NamedTuple

import msgspec
import torch
from torch import Tensor

from robopolicy.contracts import Observation, Policy, Timing
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.cloned import ClonedPolicy
from robopolicy.policy.draws import Draws
from robopolicy.policy.layers import mlp
from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Amount, Count, doc
from robopolicy.rl.method import Learners, Method, estimation_loss
from robopolicy.rl.settings import Settings
from robopolicy.rl.transitions import Memo
from robopolicy.seeds import combine, uniform
from robopolicy.spec import Spec

TEACHERS = "teacher's "
"""Begins the name of a camera as the teacher sees it, where that differs from what the student sees."""

_GUIDED = 0.25  # of the budget, over which the share of episodes that the teacher plays falls from all to none
_NOISE_DRAWS = 2


class Config(Settings, frozen=True, kw_only=True):
    image_size: Annotated[int, msgspec.Meta(ge=16, le=1024), doc("Pixels on each side of the student's images.")] = 64
    keypoints: Annotated[Count, doc("Points that its CNN finds in each image.")] = 32
    flow_steps: Annotated[Count, doc("Its Euler steps from noise to a chunk.")] = 4
    updates_per_round: Annotated[Count, doc("Gradient steps for each chunk that all environments play.")] = 12
    scene_weight: Annotated[Amount, doc("Weight of its second task: telling the simulator's state.")] = 1.0


class _Sight(NamedTuple):
    spec: Spec
    timing: Timing


class Dagger(Method):
    defaults = {
        "env_steps": 2_500_000,
        "batch_size": 32,
        "depth": 3,
        "actor_rate": 2e-3,
        "learning_rate": 2e-3,
        "estimator": False,
    }
    image_bytes = 600_000_000
    config: Config
    policy: ClonedPolicy

    def __init__(self, student: ClonedPolicy, config: Config, sim_state_size: int, teacher: Policy) -> None:
        super().__init__(student, config, sim_state_size)
        self._teacher = (teacher,)  # in a tuple, as it is no part of this

    def build(self, base: SteerablePolicy) -> Learners:
        assert isinstance(base, ClonedPolicy)
        self.policy = base
        self.scene_head = mlp(base.feature_size, self.config.width, 1, self.truth_size)
        return [self.scene_head], [base]

    @property
    def observer(self) -> _Sight:
        spec, shown = self.policy.spec, self._teacher[0].spec.cameras
        cameras = spec.cameras | {TEACHERS + name: size for name, size in shown.items()}
        told = self._teacher[0].spec.instructions if spec.instructions is None else spec.instructions
        return _Sight(msgspec.structs.replace(spec, cameras=cameras, instructions=told), self.policy.timing)

    @property
    def studies(self) -> bool:
        return True

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        (teacher,), student = self._teacher, self.policy
        shown = replace(
            observation, images={name: observation.images[TEACHERS + name] for name in teacher.spec.cameras}
        )
        taught = student.tensor(teacher.sample(shown)[:, 0])
        own = student.normalizer.to_robot(student.decode(encoded, student.noise(observation)), encoded["state"])
        assert observation.episode is not None
        guided = student.tensor(uniform(combine(observation.episode, -2), 1)) > self.progress / _GUIDED
        memo = self.remember(observation, encoded) | {"taught": student.normalizer.to_unit(taught, encoded["state"])}
        return torch.where(guided[..., None], taught, own), memo

    def study(self, draw: Callable[[int], Memo]) -> Tensors:
        config, student = self.config, self.policy
        draws = Draws(config.batch_size, slice(None), student.device, _NOISE_DRAWS)
        for _ in range(config.updates_per_round):
            seen = draw(config.batch_size)
            encoded = student.encode(seen)
            results = {"imitation_loss": student.head.loss(encoded, seen["taught"], draws).mean()}
            if self.truth_size:
                told, truth = self.scene_head(encoded["features"]).float(), self.truth(seen)
                results["scene_loss"] = config.scene_weight * estimation_loss(told, truth)
            results = self.descend(results)
        return results
