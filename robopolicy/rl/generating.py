"""What the methods that train a head by its likelihoods share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.errors import UserError
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.heads.base import Exploring
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.tuned import Tuned, TunedConfig
from robopolicy.recipes import Rate, doc
from robopolicy.rl.imitation import imitation_errors
from robopolicy.rl.on_policy import OnPolicyMethod
from robopolicy.rl.transitions import Memo, Transitions

FirstNoise = Annotated[Rate, doc("Noise added by the first denoising step, in spreads of the demonstrated chunks.")]
LastNoise = Annotated[Rate, doc("Noise added by the last denoising step.")]


class Generating(OnPolicyMethod):
    keeps_context = keeps_plans = True
    policy: Tuned

    def use_head(
        self, base: SteerablePolicy, first_noise: float, last_noise: float, smooth: bool, temperature: float = 1.0
    ) -> None:
        self.policy = Tuned(base, TunedConfig())
        self._exploration = Exploring(temperature, first_noise, last_noise, smooth)
        if not self.policy.head.has_likelihoods:
            raise UserError("This method needs likelihoods: a 'flow' or 'tokens' head, or 'diffusion' with DDIM.")

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy, memo = self.policy, self.remember(observation, encoded)
        with self._exactly():
            chunks, memo["trace"] = policy.head.explore(memo, policy.noise(observation), self._exploration)
        memo["log_likelihoods"] = self.log_likelihoods(memo)
        return policy.normalizer.to_robot(chunks, encoded["state"]), memo

    def log_likelihoods(self, memo: Memo) -> Tensor:
        """(B, choices): one for each denoising step or token."""
        with self._exactly():
            return self.pooled(self.policy.head.log_likelihoods(memo, memo["trace"], self._exploration))

    def pooled(self, log_likelihoods: Tensor) -> Tensor:
        """Over the values of each choice."""
        return log_likelihoods.sum(2)

    def cloning_errors(self, recorded: Transitions) -> Tensor:
        return imitation_errors(self.policy, recorded, feature_noise=0)

    def _exactly(self) -> AbstractContextManager[object]:
        """Rounding a small head's outputs to bf16 would move the ratios as far as the clip allows."""
        return nullcontext() if self.policy.head.body.large else torch.autocast(self.policy.device.type, enabled=False)
