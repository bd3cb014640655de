"""DSRL-SAC (arXiv 2506.15799): the frozen sampler is part of the environment, and its starting noise is the action."""

from typing import Annotated

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.steering import Steering, SteeringConfig
from robopolicy.recipes import Rate, doc
from robopolicy.rl.method import Learners
from robopolicy.rl.off_policy import OffPolicyMethod
from robopolicy.rl.settings import OffPolicySettings, part
from robopolicy.rl.soft import Entropy, Softness, Temperature
from robopolicy.rl.transitions import Memo, Transitions


class Config(OffPolicySettings, frozen=True, kw_only=True):
    bound: Annotated[Rate, doc("Largest value of the noise that is chosen.")] = 1.5
    repeat_noise: Annotated[bool, doc("Choose one step's noise, and repeat it along the chunk.")] = True
    entropy: Entropy = 0.0
    temperature: Temperature = 0.01


class Dsrl(OffPolicyMethod):
    defaults = {"actor_every": 2}
    config: Config
    policy: Steering

    def build(self, base: SteerablePolicy) -> Learners:
        self.policy = Steering(base, part(SteeringConfig, self.config))
        self.softness = Softness(self.config.entropy, self.config.temperature)
        return [self.use_critic(self.scene_size + self.policy.size)], [self.policy.actor, self.softness]

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy, memo = self.policy, self.remember(observation, encoded)
        memo["choice"], _ = self._draw(memo)
        chunks = policy.base.decode(encoded, policy.noise_for(memo["choice"]))
        return policy.normalizer.to_robot(chunks, encoded["state"]), memo

    def losses(self, batch: Transitions) -> Tensors:
        with torch.no_grad():
            next_value = self.target_value(self._inputs(batch.next_memo, self._draw(batch.next_memo)[0]), least_of=2)
        return self.backup(self.outputs(self._inputs(batch.memo, batch.memo["choice"])), batch, next_value)

    def actor_losses(self, batch: Transitions) -> Tensors:
        choice, log_density = self._draw(batch.memo)
        scores = self.scores(self._inputs(batch.memo, choice), frozen=True).amin(0)
        return self.softness.losses(scores, log_density, self.policy.size)

    def _draw(self, memo: Memo) -> tuple[Tensor, Tensor]:
        return self.softness.draw(self.policy.outputs(memo["features"]))

    def _inputs(self, memo: Memo, choice: Tensor) -> Tensor:
        return torch.cat([self.scene(memo), self.config.bound * choice.tanh()], dim=1)
