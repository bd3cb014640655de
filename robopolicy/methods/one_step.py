"""For `distill --one-step`: a head's first guess learns to be what all its steps make of the same noise."""

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers.tuned import Tuned, TunedConfig
from robopolicy.rl.method import Learners
from robopolicy.rl.off_policy import OffPolicyMethod
from robopolicy.rl.settings import OffPolicySettings
from robopolicy.rl.transitions import Memo, Transitions

Config = OffPolicySettings


class OneStep(OffPolicyMethod):
    defaults = {
        "env_steps": 300_000,
        "offline_updates": 3000,
        "updates_per_chunk": 0.1,
        "actor_rate": 1e-3,
        "estimator": False,
        "patience": 0,
    }
    privileged, keeps_context = False, True
    config: Config
    policy: Tuned

    def build(self, base: SteerablePolicy) -> Learners:
        self.policy = Tuned(base, TunedConfig(one_step=True))
        return [], [self.policy.head]

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        chunks = self.policy.decode(encoded, self.policy.noise(observation))
        return self.policy.normalizer.to_robot(chunks, encoded["state"]), self.remember(observation, encoded)

    def losses(self, batch: Transitions) -> Tensors:
        noise = self.policy.fresh_noise(len(batch.reward))
        noise[::2] *= self.policy.temperature  # as for the chunk that is executed; the rest, as for alternatives
        with torch.no_grad():
            taught = self.policy.base.decode(batch.memo, noise)
        return {"distillation_loss": (self.policy.decode(batch.memo, noise) - taught).square().mean()}
