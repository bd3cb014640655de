"""Flow Q-learning (arXiv 2502.02538) over chunks, which is Q-chunking's QC-FQL.

A head only imitates. A one-step copy climbs the critic, while staying near what that head makes of the same noise.
"""

from typing import Annotated

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.tuned import Tuned, TunedConfig
from robopolicy.recipes import Rate, doc
from robopolicy.rl.imitation import Failures, FeatureNoise, imitation_loss
from robopolicy.rl.method import Learners
from robopolicy.rl.off_policy import OffPolicyMethod
from robopolicy.rl.settings import Exploration, OffPolicySettings
from robopolicy.rl.transitions import Memo, Transitions


class Config(OffPolicySettings, frozen=True, kw_only=True):
    closeness: Annotated[Rate, doc("FQL's alpha: the weight of staying near the head that imitates.")] = 10.0
    exploration: Exploration = 0.1
    imitate_failures: Failures = False
    feature_noise: FeatureNoise = 0.2


class Fql(OffPolicyMethod):
    defaults = {
        "env_steps": 400_000,
        "batch_size": 128,
        "updates_per_chunk": 0.1,
        "actor_rate": 1e-3,
        "offline_updates": 500,
        "data_share": 0.25,
        "hindsight": True,
        "warm_up": 0.2,
    }
    keeps_context = keeps_plans = needs_returns = True
    config: Config
    policy: Tuned

    def build(self, base: SteerablePolicy) -> Learners:
        self.policy, self.teacher = Tuned(base, TunedConfig(one_step=True)), Tuned(base, TunedConfig())
        critic = self.use_critic(self.scene_size + (base.timing.execute + 1) * len(base.spec.action))
        return [critic], [self.policy.head, self.teacher.head]

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy, noise = self.policy, self.policy.fresh_noise(len(observation))
        usual = policy.base.decode(encoded, torch.zeros_like(noise))[:, : policy.timing.execute]
        explored = policy.decode(encoded, noise) + self.config.exploration * torch.randn_like(noise[:, :1])
        chunks = policy.normalizer.to_robot(explored, encoded["state"])
        return chunks, self.remember(observation, encoded) | {"usual": usual}

    def losses(self, batch: Transitions) -> Tensors:
        config = self.config
        with torch.no_grad():
            following = self.policy.decode(batch.next_memo, self.policy.fresh_noise(len(batch.reward)))
            next_value = self.target_value(self._inputs(batch.next_memo, following))
        results = self.backup(self.outputs(self._inputs(batch.memo, batch.action)), batch, next_value)
        imitation = imitation_loss(self.teacher, batch, config.feature_noise, config.imitate_failures)
        return results | {"imitation_loss": imitation} | self.student_losses(batch)

    def student_losses(self, batch: Transitions) -> Tensors:
        """It follows its teacher from the start, and the critic only after the warm-up."""
        noise = self.policy.fresh_noise(len(batch.reward))
        with torch.no_grad():
            taught = self.teacher.decode(batch.memo, noise)
        chunks = self.policy.decode(batch.memo, noise)
        distance, score = (chunks - taught).square().mean(), self.scores(self._inputs(batch.memo, chunks), frozen=True)
        return {
            "actor_loss": self.config.closeness * distance - (self.progress >= self.config.warm_up) * score.mean(),
            "distance": distance,
        }

    def _inputs(self, memo: Memo, chunks: Tensor) -> Tensor:
        """Of a chunk the critic sees its mean departure. Its slope along each single step would only add jitter."""
        difference = (chunks[:, : self.policy.timing.execute] - memo["usual"]).mean(1, keepdim=True)
        departure = self.policy.normalizer.departure(difference)
        return torch.cat([self.scene(memo), memo["usual"].flatten(1), departure], dim=1)
