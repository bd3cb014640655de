"""An off-policy residual: an actor climbs a critic's gradient to correct each chunk of a frozen policy.

It is ResFiT with one correction a chunk and one critic, which costs a fraction as much for each step played.
"""

from typing import Annotated

import torch
from torch import Tensor

from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Rate, doc
from robopolicy.rl.correcting import Correcting, CorrectingSettings
from robopolicy.rl.settings import Exploration, FinalExploration
from robopolicy.rl.transitions import Memo, Transitions

_SMOOTHING = 0.1  # noise on the next correction, so that the target does not rest on a spike of the critic


class Config(CorrectingSettings, frozen=True, kw_only=True):
    restraint: Annotated[Rate, doc("Penalty on the size of corrections at first, when the critic knows least.")] = 2.0
    final_restraint: Annotated[Rate, doc("Penalty on the size of corrections at the end.")] = 0.1
    exploration: Exploration = 0.25
    final_exploration: FinalExploration = 0.12


class ResidualLearning(Correcting):
    defaults = {"env_steps": 1_500_000, "critics": 1, "patience": 2, "actor_every": 2, "data_share": 0.1}
    config: Config

    def explore(self, memo: Memo) -> Tensor:
        correction, amount = self.correction(memo), self.between(self.config.exploration, self.config.final_exploration)
        return correction + amount * torch.randn_like(correction)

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
