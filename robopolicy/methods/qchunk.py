"""Q-chunking (arXiv 2507.07969): the best of N chunks from a head that only imitates. `fql` is its one-step variant."""

from torch import Tensor

from robopolicy.rl.choosing import ImitatingChooser, ImitatingSettings
from robopolicy.rl.transitions import Memo

Config = ImitatingSettings


class QChunk(ImitatingChooser):
    defaults = {
        "foresight": 0.1,
        "env_steps": 400_000,
        "batch_size": 128,
        "candidates": 4,
        "updates_per_chunk": 0.15,
        "actor_rate": 1e-3,
        "offline_updates": 500,
        "data_share": 0.25,
        "hindsight": True,
    }
    config: Config

    def next_value(self, memo: Memo) -> Tensor:
        return self.target_value(self.next_inputs(memo))
