"""Learns a `Judge` from recorded episodes by implicit Q-learning, which never asks any policy for an action."""

from typing import Annotated

import torch
from torch import Tensor

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.layers import Ensemble
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.ranked import Ranked, RankedConfig
from robopolicy.recipes import Amount, doc
from robopolicy.rl.method import Learners, estimation_loss
from robopolicy.rl.off_policy import OffPolicyMethod
from robopolicy.rl.settings import Candidates, Expectile, OffPolicySettings, part
from robopolicy.rl.transitions import Memo, Transitions

_SCENE_SIZE = 32  # where there is no simulator's state to estimate


class RankingSettings(OffPolicySettings, frozen=True, kw_only=True):
    candidates: Candidates = 16
    softness: Annotated[Amount, doc("Draw from softmax(value / this), with values from 0 to 1; 0 takes the best.")] = (
        0.0
    )
    expectile: Expectile = 0.7
    instructions: Annotated[tuple[str, ...], doc("Examples for a critic that reads; by default, from the data.")] = ()


class Ranking(OffPolicyMethod):
    """The judge's CNN learns through the critic and, if the data has it, by estimating the simulator's state."""

    config: RankingSettings

    def build(self, base: SteerablePolicy) -> Learners:
        config, steps, scene_size = self.config, base.timing.execute, self.truth_size or _SCENE_SIZE
        angles = tuple(base.normalizer.angles)
        self.policy = Ranked(base, part(RankedConfig, config, steps=steps, angles=angles, scene_size=scene_size))
        self.judge = judge = self.policy.judge
        self.state_value = Ensemble(1, judge.critic_inputs.size, config.width, config.depth, 1)
        return [self.use_critic(judge.critics), self.state_value, *filter(None, [judge.estimator])], []

    def fit(self, seen: Observation, chunks: Floats) -> None:
        """Give the judge its scales, from states and the chunks that followed them."""
        policy = self.policy
        self.judge.normalizer.fit(policy.tensor(seen.state[:, -1:]), policy.tensor(chunks[:, : policy.timing.execute]))

    def perceive(self, observation: Observation) -> Tensors:
        policy = self.policy
        return policy.inputs(observation.prepared_for(policy.spec, policy.timing))

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        """It only ever follows a recording, so it gives no chunk."""
        glimpse = self.judge.glimpse(encoded)
        memo = self.remember(observation, {"features": glimpse["known"]})
        return torch.empty(len(observation)), memo | glimpse

    def scene(self, memo: Memo) -> Tensor:
        return memo["known"]

    def losses(self, batch: Transitions) -> Tensors:
        judge, config, memo = self.judge, self.config, batch.memo
        features = judge.features(memo)
        action = judge.to_unit(self.policy.normalizer.to_robot(batch.action, memo["state"]), memo["state"])
        inputs = judge.critic_inputs(features, action[:, None])[:, 0]
        with torch.no_grad():
            after = judge.features(batch.next_memo)
            next_value, worth = self.value(self._standing(after, action)), self.target_value(inputs, config.critics)
        outputs, standing = self.outputs(inputs), self._standing(features.detach(), action)
        results = self.backup(outputs, batch, next_value) | {
            "state_value_loss": self.expectile_loss(standing, worth, config.expectile),
        }
        if judge.estimator and self.truth_size:
            truth = self.truth(memo)
            results["estimator_loss"] = estimation_loss(features[:, -self.truth_size :], truth)
        return results

    def _standing(self, features: Tensor, like: Tensor) -> Tensor:
        """The score of a state, which is seen as the critic sees it, with a chunk that is always the same."""
        return self.state_value(self.judge.critic_inputs(features, torch.zeros_like(like)[:, None]))[0, :, 0, 0]  # type: ignore[no-any-return]
