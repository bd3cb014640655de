"""RLPD (arXiv 2302.02948): SAC with half of each batch from prior data, and an ensemble of layer-normed critics."""

from typing import Annotated

import torch

from robopolicy.policy.stages import Tensors
from robopolicy.recipes import doc
from robopolicy.rl.correcting import SoftCorrecting, SoftSettings
from robopolicy.rl.transitions import Transitions


class Config(SoftSettings, frozen=True, kw_only=True):
    entropy_backup: Annotated[bool, doc("Count future entropy in values, as plain SAC does.")] = False


class Rlpd(SoftCorrecting):
    defaults = {"critics": 3, "warm_up": 0.15, "actor_every": 2}
    config: Config

    def losses(self, batch: Transitions) -> Tensors:
        with torch.no_grad():
            corrections, log_density = self.draw(batch.next_memo)
            next_value = self.target_value(self.correcting(batch.next_memo, corrections), least_of=2)
            if self.config.entropy_backup:
                next_value = next_value - self.softness.temperature * log_density
        return self.backup(self.outputs(self.executing(batch.memo, batch.action)), batch, next_value)
