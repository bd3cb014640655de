"""A residual for very few steps: a model foresees where a corrected chunk leads, and a critic values that state.

A few hundred episodes tell little about what an action is worth. But every chunk shows what it does, and every state
of an episode shares its outcome. The actor climbs the value of the foreseen state, as in SVG(1) (arXiv 1510.09142).
"""

from typing import Annotated

import torch
from torch import Tensor, nn

from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.layers import Ensemble
from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Amount, Rate, doc
from robopolicy.rl.correcting import Correcting, CorrectingSettings
from robopolicy.rl.method import Learners
from robopolicy.rl.settings import Exploration, FinalExploration
from robopolicy.rl.transitions import Memo, Transitions


class Config(CorrectingSettings, frozen=True, kw_only=True):
    restraint: Annotated[Rate, doc("Penalty on the size of corrections at first, when the critic knows least.")] = 6.0
    final_restraint: Annotated[Rate, doc("Penalty on the size of corrections at the end.")] = 2.0
    exploration: Exploration = 0.15
    final_exploration: FinalExploration = 0.05
    scene_noise: Annotated[Amount, doc("Noise on the states that the critic learns from, against memorising.")] = 0.3


class Foresight(Correcting):
    defaults = {
        "env_steps": 36_000,
        "num_envs": 16,
        "updates_per_chunk": 1,
        "batch_size": 128,
        "width": 128,
        "estimator_steps": 20,
        "patience": 1.5,
        "hindsight": True,
        "gamma": 0.997,
        "warm_up": 0.15,
        "data_share": 0.2,
        "critics": 3,
        "actor_rate": 1e-3,
    }
    needs_returns = True
    config: Config

    def build(self, base: SteerablePolicy) -> Learners:
        config, (_, actors) = self.config, super().build(base)
        self.model = Ensemble(1, self.critic.stacked[0].shape[2], config.width, config.depth, self.scene_size)
        return [self.use_critic(self.scene_size), self.model], actors

    def explore(self, memo: Memo) -> Tensor:
        correction, amount = self.correction(memo), self.between(self.config.exploration, self.config.final_exploration)
        return correction + amount * torch.randn_like(correction)

    def losses(self, batch: Transitions) -> Tensors:
        now, after = self.scene(batch.memo), self.scene(batch.next_memo)
        scores = self.scores(now + self.config.scene_noise * torch.randn_like(now))
        foreseen = now + self.model(self.executing(batch.memo, batch.action))[0]
        return {
            "value": batch.returns.mean(),
            "value_loss": self.errors(scores, batch.returns).mean(),
            "model_loss": nn.functional.smooth_l1_loss(foreseen, after, beta=0.05),
        }

    def actor_losses(self, batch: Transitions) -> Tensors:
        config, correction = self.config, self.correction(batch.memo)
        foreseen = self.scene(batch.memo) + self.model(self.correcting(batch.memo, correction), frozen=True)[0]
        size, restraint = correction.square().mean(), self.between(config.restraint, config.final_restraint)
        return {
            "actor_loss": restraint * size - self.scores(foreseen, frozen=True).mean(),
            "correction": size.detach().sqrt(),
        }
