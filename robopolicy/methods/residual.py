"""An off-policy residual: an actor climbs a critic's gradient to correct each chunk of a frozen policy.

It is ResFiT with one correction a chunk and one critic, which costs a fraction as much for each step played.
"""

from typing import Annotated

import torch

from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Rate, doc
from robopolicy.rl.correcting import NoisyCorrecting, NoisySettings
from robopolicy.rl.transitions import Transitions

_SMOOTHING = 0.1  # noise on the next correction, so that the target does not rest on a spike of the critic


class Config(NoisySettings, frozen=True, kw_only=True):
    restraint: Annotated[Rate, doc("Penalty on the size of corrections at first, when the critic knows least.")] = 2.0
    final_restraint: Annotated[Rate, doc("Penalty on the size of corrections at the end.")] = 0.1


class ResidualLearning(NoisyCorrecting):
    defaults = {"env_steps": 1_500_000, "critics": 1, "actor_every": 2, "data_share": 0.1}
    config: Config

    def losses(self, batch: Transitions) -> Tensors:
        with torch.no_grad():
            correction = self.correction(batch.next_memo)
            smoothed = correction + _SMOOTHING * torch.randn_like(correction)
            next_value = self.target_value(self.correcting(batch.next_memo, smoothed))
        return self.backup(self.outputs(self.executing(batch.memo, batch.action)), batch, next_value)

    def actor_losses(self, batch: Transitions) -> Tensors:
        correction = self.correction(batch.memo)
        size, restraint = (
            correction.square().mean(),
            self.between(self.config.restraint, self.config.final_restraint, 0.5),
        )
        score = self.scores(self.correcting(batch.memo, correction), frozen=True).mean()
        return {"actor_loss": restraint * size - score, "correction": size.detach().sqrt()}
