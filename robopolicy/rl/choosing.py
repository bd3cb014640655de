"""Q-learning over whole chunks, where the only actions on offer are a sampler's."""

from abc import abstractmethod
from typing import Annotated

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.choosing import BestOfN, BestOfNConfig
from robopolicy.policy.wrappers.tuned import Tuned, TunedConfig
from robopolicy.recipes import doc
from robopolicy.rl.imitation import Failures, FeatureNoise, imitation_loss
from robopolicy.rl.method import Learners
from robopolicy.rl.off_policy import OffPolicyMethod
from robopolicy.rl.settings import Candidates, OffPolicySettings, part
from robopolicy.rl.transitions import Memo, Transitions


class ChoosingSettings(OffPolicySettings, frozen=True, kw_only=True):
    candidates: Candidates = 8
    relative: Annotated[bool, doc("Show critics the samples' mean, and how each candidate departs from it.")] = True


class ChoosingMethod(OffPolicyMethod):
    privileged = False  # Its critic is part of the policy.
    config: ChoosingSettings
    policy: BestOfN

    def build(self, base: SteerablePolicy) -> Learners:
        self.policy = BestOfN(base, part(BestOfNConfig, self.config))
        return [self.use_critic(self.policy.critics)], []

    @abstractmethod
    def next_value(self, memo: Memo) -> Tensor: ...

    def choose(self, features: Tensor, candidates: Tensor) -> Tensor:
        return self.policy.best(self.policy.critics, features, candidates, self.policy.usual(candidates))

    def scene(self, memo: Memo) -> Tensor:
        return memo["features"]

    def usual(self, memo: Memo) -> Tensor:
        return memo["usual"]

    def inputs(self, memo: Memo, chunks: Tensor) -> Tensor:
        """The critic's, for one chunk (B, K, A) a row."""
        return self.policy.shown(memo["features"], chunks[:, None], self.usual(memo))[:, 0]

    def losses(self, batch: Transitions) -> Tensors:
        with torch.no_grad():
            next_value = self.next_value(batch.next_memo)
        return self.backup(self.outputs(self.inputs(batch.memo, batch.action)), batch, next_value)


class ImitatingSettings(ChoosingSettings, frozen=True, kw_only=True):
    imitate_failures: Failures = False
    feature_noise: FeatureNoise = 0.2


class ImitatingChooser(ChoosingMethod):
    """Its sampler goes on imitating replay and gets no gradient from the critic, so each backup samples it anew."""

    keeps_context = keeps_plans = needs_returns = True
    config: ImitatingSettings

    def build(self, base: SteerablePolicy) -> Learners:
        self._sampler = (Tuned(base, TunedConfig()),)  # a part of the policy
        return super().build(*self._sampler)[0], [self._sampler[0].head]

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy = self.policy
        samples = policy.propose(encoded, policy.noise(observation))
        chunks = policy.normalizer.to_robot(self.choose(encoded["features"], samples), encoded["state"])
        return chunks, self.remember(observation, encoded) | {"usual": policy.usual(samples)}

    def next_inputs(self, memo: Memo) -> Tensor:
        """The critic's, for the chunk that would be chosen today."""
        features = memo["features"]
        samples = self.policy.propose(memo, self.policy.fresh_noise(len(features)))
        return self.inputs(memo | {"usual": self.policy.usual(samples)}, self.choose(features, samples))

    def losses(self, batch: Transitions) -> Tensors:
        imitation = imitation_loss(self._sampler[0], batch, self.config.feature_noise, self.config.imitate_failures)
        return super().losses(batch) | {"imitation_loss": imitation}
