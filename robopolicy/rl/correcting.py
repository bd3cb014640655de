"""Off-policy methods whose actor corrects each chunk of the base, under a critic of the corrected chunk."""

from abc import abstractmethod
from typing import Annotated

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors, run_stages
from robopolicy.policy.wrappers.residual import Residual, ResidualConfig
from robopolicy.recipes import Rate, doc
from robopolicy.rl.method import Learners
from robopolicy.rl.off_policy import OffPolicyMethod
from robopolicy.rl.settings import Exploration, OffPolicySettings, Reach, part
from robopolicy.rl.soft import Entropy, Softness, Temperature
from robopolicy.rl.transitions import Memo, Transitions


class CorrectingSettings(OffPolicySettings, frozen=True, kw_only=True):
    reach: Reach = 2.0
    from_scratch: Annotated[bool, doc("Correct the mean demonstrated motion, and not the base's chunk.")] = False


class Correcting(OffPolicyMethod):
    stochastic = False
    policy: Residual

    def build(self, base: SteerablePolicy) -> Learners:
        self.policy = policy = Residual(base, part(ResidualConfig, self.config, stochastic=self.stochastic))
        action_size = (policy.joined_size - policy.feature_size) * (1 + self.config.magnify)
        return [self.use_critic(self.scene_size + action_size)], [policy.actor]

    @abstractmethod
    def explore(self, memo: Memo) -> Tensor:
        """Corrections."""

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy = self.policy
        chunks = run_stages(policy.proposing_stages(), encoded | {"noise": policy.noise(observation)})["chunks"]
        memo = self.remember(observation, encoded) | {"chunks": chunks[:, : policy.timing.execute]}
        return policy.normalizer.to_robot(policy.actor.applied(chunks, self.explore(memo)), encoded["state"]), memo

    def correction(self, memo: Memo) -> Tensor:
        return self.policy.actor.correction(memo["features"], memo["chunks"])

    def executing(self, memo: Memo, action: Tensor) -> Tensor:
        """The critic's inputs, for actions (..., B, execute, A)."""
        known, shown = [self.scene(memo)], action.flatten(-2)
        if self.config.magnify:
            known.append(memo["chunks"].flatten(1))
            shown = self.policy.normalizer.departure(action - memo["chunks"])
        return torch.cat([torch.cat(known, dim=1).expand(*action.shape[:-2], -1), shown], dim=-1)

    def correcting(self, memo: Memo, corrections: Tensor) -> Tensor:
        """The critic's inputs, for corrections (..., B, size)."""
        return self.executing(memo, self.policy.actor.applied(memo["chunks"], corrections))


class NoisySettings(CorrectingSettings, frozen=True, kw_only=True):
    exploration: Exploration = 0.25
    final_exploration: Annotated[Rate, doc("Noise on what the actor chooses, at the end.")] = 0.12


class NoisyCorrecting(Correcting):
    """Explores with Gaussian noise that falls through the budget."""

    config: NoisySettings

    def explore(self, memo: Memo) -> Tensor:
        correction, amount = self.correction(memo), self.between(self.config.exploration, self.config.final_exploration)
        return correction + amount * torch.randn_like(correction)


class SoftSettings(CorrectingSettings, frozen=True, kw_only=True):
    reach: Reach = 0.6
    entropy: Entropy = -0.2
    temperature: Temperature = 0.01


class SoftCorrecting(Correcting):
    """With soft actor-critic's actor."""

    stochastic = True
    config: SoftSettings

    def build(self, base: SteerablePolicy) -> Learners:
        self.softness = Softness(self.config.entropy, self.config.temperature)
        critics, actors = super().build(base)
        return critics, [*actors, self.softness]

    def draw(self, memo: Memo, *count: int) -> tuple[Tensor, Tensor]:
        """Corrections (*count, B, size), and their log-densities."""
        outputs = self.policy.actor.outputs(memo["features"], memo["chunks"])
        return self.softness.draw(outputs.expand(*count, -1, -1), self.config.reach)

    def explore(self, memo: Memo) -> Tensor:
        return self.draw(memo)[0]

    def actor_losses(self, batch: Transitions) -> Tensors:
        corrections, log_density = self.draw(batch.memo)
        scores = self.scores(self.correcting(batch.memo, corrections), frozen=True).mean(0)
        return self.softness.losses(scores, log_density, corrections.shape[1])
