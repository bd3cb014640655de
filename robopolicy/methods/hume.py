"""After Hume (arXiv 2505.21432): a critic picks a slow plan, and a fast network finishes it from fresh observations."""

from dataclasses import replace

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.reflexive import Reflexive, ReflexiveConfig
from robopolicy.rl.method import Learners, weighted_mean
from robopolicy.rl.ranking import Ranking, RankingSettings
from robopolicy.rl.settings import Reach, part
from robopolicy.rl.transitions import Memo, Transitions


class Config(RankingSettings, frozen=True, kw_only=True):
    reach: Reach = 0.25


class Hume(Ranking):
    """The fast network is shown one of the base's samples and the recorded states, and imitates the successes."""

    defaults = {
        "foresight": 0.1,
        "estimator": False,
        "gamma": 0.985,
        "candidates": 5,
        "warm_up": 0,
        "actor_every": 4,
    }
    feels = needs_returns = True
    config: Config
    policy: Reflexive

    def build(self, base: SteerablePolicy) -> Learners:
        critics, _ = super().build(base)
        self._base = (base,)  # a part of the policy
        self.policy = Reflexive(self.policy, part(ReflexiveConfig, self.config))
        return critics, [self.policy.actor]

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        (base,), (nothing, memo) = self._base, super().act(observation, encoded)
        seen = base.perceive(observation)
        chunks = base.decode(seen, base.fresh_noise(len(observation)))[:, : base.timing.execute]
        return nothing, memo | {"features": seen["features"], "chunks": chunks}

    def digest(self, transitions: Transitions) -> Transitions:
        within = transitions.within
        return replace(
            transitions, memo=transitions.memo | {name: within[name] for name in ("states", "steps")}, within={}
        )

    def actor_losses(self, batch: Transitions) -> Tensors:
        policy, memo, steps = self.policy, batch.memo, batch.action.shape[1]
        inputs = policy.inputs_at(policy.cues(memo["features"], memo["chunks"]), memo["state"], memo["states"])
        wanted = (batch.action - memo["chunks"]) * policy.normalizer.chunk.scale[:steps] / policy.reach
        errors = (policy.correction(inputs) - wanted.clamp(-1, 1)).square().mean(2)
        taken = torch.arange(steps, device=errors.device) < memo["steps"][:, None]
        return {"corrector_loss": weighted_mean(errors, taken & (batch.returns > 0)[:, None])}
