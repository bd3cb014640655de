"""Cal-QL (arXiv 2303.05479): CQL pushes down the values of untried actions, but not below the data's own return."""

import math
from typing import Annotated

import torch
from torch import Tensor

from robopolicy.policy.stages import Tensors
from robopolicy.recipes import Amount, Count, doc
from robopolicy.rl.correcting import SoftCorrecting, SoftSettings
from robopolicy.rl.transitions import Transitions

_BOUNDED_SCALE = 100.0  # Values from 0 to 1 would count for nothing beside log-densities.


class Config(SoftSettings, frozen=True, kw_only=True):
    conservatism: Annotated[Amount, doc("Weight of the penalty on actions that the data does not have.")] = 0.02
    samples: Annotated[Count, doc("Actions of each kind in that penalty, and in the backup.")] = 2


class CalQl(SoftCorrecting):
    defaults = {
        "batch_size": 128,
        "offline_updates": 500,
        "actor_every": 2,
        "warm_up": 0.15,
        "data_share": 0.25,
    }
    needs_returns = True
    config: Config

    def losses(self, batch: Transitions) -> Tensors:
        config, memo, count = self.config, batch.memo, self.config.samples
        with torch.no_grad():
            (here, here_density), (there, there_density) = self.draw(memo, count), self.draw(batch.next_memo, count)
            next_value = self.target_value(self.correcting(batch.next_memo, there), config.critics).amax(0)
            uniform = config.reach * (2 * torch.rand_like(here) - 1).clamp(-0.999, 0.999).atanh()
            tried = self.correcting(memo, torch.cat([uniform, here, there]))
        outputs = self.outputs(torch.cat([self.executing(memo, batch.action)[None], tried]))
        scale = _BOUNDED_SCALE if config.bounded else 1.0
        data, uniforms, own = (scale * self.value(outputs[..., 0])).split([1, count, 2 * count], dim=1)  # type: ignore[no-untyped-call]
        densities = torch.cat([here_density, there_density])
        gap = penalty(data[:, 0], uniforms, own, densities, scale * batch.returns, here.shape[2]) / scale
        return self.backup(outputs[:, 0], batch, next_value) | {"conservative_loss": config.conservatism * gap}


def penalty(data: Tensor, uniform: Tensor, own: Tensor, log_densities: Tensor, returns: Tensor, size: int) -> Tensor:
    """From the values (critics, B) of the data's actions, and (critics, N, B) of uniform ones and the policy's own."""
    floored = torch.maximum(own, returns) - log_densities
    return (torch.cat([uniform + size * math.log(2), floored], dim=1).logsumexp(1) - data).mean()
