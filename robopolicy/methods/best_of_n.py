"""Q-chunking's critic over a sampler that stays frozen.

Each observation's candidates are therefore drawn once and kept in replay, and an update never runs the base policy.
"""

from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.stages import Tensors
from robopolicy.rl.choosing import ChoosingMethod, ChoosingSettings
from robopolicy.rl.transitions import Memo

Config = ChoosingSettings


class BestOfNLearning(ChoosingMethod):
    defaults = {
        "foresight": 0.1,
        "env_steps": 800_000,
        "gamma": 0.985,
        "updates_per_chunk": 0.1,
        "data_share": 0.1,
    }
    config: Config

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy = self.policy
        candidates = policy.propose(encoded, policy.noise(observation))
        chunks = policy.normalizer.to_robot(self.choose(encoded["features"], candidates), encoded["state"])
        kept = candidates[:, :, : policy.timing.execute].half()  # most of replay's size
        return chunks, self.remember(observation, encoded) | {"candidates": kept}

    def next_value(self, memo: Memo) -> Tensor:
        # The critics choose and the targets judge, so that one network's errors are not also rewarded by it.
        return self.target_value(self.inputs(memo, self.choose(memo["features"], memo["candidates"].float())))

    def usual(self, memo: Memo) -> Tensor:
        return self.policy.usual(memo["candidates"].float())
