"""EXPO (arXiv 2507.07986): a head imitates, a small editor moves its samples uphill, and a critic picks among both."""

import torch
from torch import Tensor

from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.residual import Corrector
from robopolicy.rl.choosing import ImitatingChooser, ImitatingSettings
from robopolicy.rl.method import Learners
from robopolicy.rl.settings import Reach
from robopolicy.rl.soft import Entropy, Softness, Temperature
from robopolicy.rl.transitions import Memo, Transitions


class Config(ImitatingSettings, frozen=True, kw_only=True):
    reach: Reach = 0.5
    entropy: Entropy = 0.0
    temperature: Temperature = 0.01


class Expo(ImitatingChooser):
    defaults = {
        "foresight": 0.1,
        "env_steps": 400_000,
        "batch_size": 128,
        "candidates": 2,
        "updates_per_chunk": 0.15,
        "actor_rate": 1e-3,
        "actor_every": 2,
        "data_share": 0.25,
        "hindsight": True,
    }
    config: Config

    def build(self, base: SteerablePolicy) -> Learners:
        critics, actors = super().build(base)
        self.softness = Softness(self.config.entropy, self.config.temperature)
        return critics, [*actors, self._editor, self.softness]

    def choose(self, features: Tensor, candidates: Tensor) -> Tensor:
        edits, _ = self._edit(features[:, None].expand(-1, candidates.shape[1], -1), candidates)
        return self.policy.best(
            self.target, features, torch.cat([candidates, edits], dim=1), self.policy.usual(candidates)
        )

    def next_value(self, memo: Memo) -> Tensor:
        return self.target_value(self.next_inputs(memo), least_of=2)

    def actor_losses(self, batch: Transitions) -> Tensors:
        edits, log_density = self._edit(batch.memo["features"], batch.action)
        scores = self.scores(self.inputs(batch.memo, edits), frozen=True).mean(0)
        return self.softness.losses(scores, log_density, self._editor.size)

    @property
    def _editor(self) -> Corrector:
        assert self.policy.editor is not None
        return self.policy.editor

    def _edit(self, features: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
        corrections, log_density = self.softness.draw(self._editor.outputs(features, chunks), self.config.reach)
        return self._editor.applied(chunks, corrections), log_density
