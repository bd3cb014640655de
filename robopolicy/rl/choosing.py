"""Q-learning over whole chunks, where the only actions on offer are a sampler's."""

from abc import abstractmethod

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.choosing import BestOfN, BestOfNConfig
from robopolicy.policy.wrappers.tuned import Tuned, TunedConfig
from robopolicy.rl.imitation import Failures, FeatureNoise, imitation_loss
from robopolicy.rl.method import Learners
from robopolicy.rl.off_policy import OffPolicyMethod, foresight_loss
from robopolicy.rl.settings import Candidates, Foresight, OffPolicySettings, part
from robopolicy.rl.transitions import Memo, Transitions


class ChoosingSettings(OffPolicySettings, frozen=True, kw_only=True):
    candidates: Candidates = 8
    foresight: Foresight = 0.1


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
        return self.policy.best(self.policy.critics, features, candidates)

    def inputs(self, features: Tensor, chunks: Tensor) -> Tensor:
        """The critic's, for one chunk (B, K, A) a row."""
        return self.policy.critic_inputs(features, chunks[:, None])[:, 0]  # type: ignore[no-any-return]

    def losses(self, batch: Transitions) -> Tensors:
        before, after = batch.memo["features"], batch.next_memo["features"]
        with torch.no_grad():
            next_value = self.next_value(batch.next_memo)
        outputs = self.outputs(self.inputs(before, batch.action))
        foresight = self.config.foresight * foresight_loss(outputs, before, after)
        return self.backup(outputs[..., 0], batch, next_value) | {"foresight_loss": foresight}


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
        chunks = self.choose(encoded["features"], policy.propose(encoded, policy.noise(observation)))
        return policy.normalizer.to_robot(chunks, encoded["state"]), self.remember(observation, encoded)

    def next_chunks(self, memo: Memo) -> Tensor:
        features = memo["features"]
        return self.choose(features, self.policy.propose(memo, self.policy.fresh_noise(len(features))))

    def losses(self, batch: Transitions) -> Tensors:
        imitation = imitation_loss(self._sampler[0], batch, self.config.feature_noise, self.config.imitate_failures)
        return super().losses(batch) | {"imitation_loss": imitation}
