"""Q-learning over whole chunks, where the only actions on offer are a frozen policy's samples.

The critic and its backup are those of Q-chunking (arXiv 2507.07969). Unlike there, the sampler stays frozen, so each
observation's candidates are drawn once and kept in replay, and an update never runs the base policy. The
critics also see sines of the positions, and learn to predict what a chunk does to the state.
"""

import copy
from typing import Annotated

import torch
from torch import Tensor, nn

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.compute import Precision
from robopolicy.policy.method import Memo, Method, OffPolicy, Patience, Transitions
from robopolicy.policy.stages import Tensors
from robopolicy.policy.wrappers import BestOfN, BestOfNConfig
from robopolicy.recipes import Amount, Count, Fraction, Rate, doc


class Config(BestOfNConfig, frozen=True, kw_only=True):
    env_steps: Annotated[Count, doc("Control steps to learn from.")] = 800_000
    num_envs: Annotated[Count, doc("Environments simulated at once.")] = 128
    patience: Patience = 0.0
    gamma: Annotated[Fraction, doc("Discount for each control step.")] = 0.985
    precision: Annotated[Precision, doc("auto, bf16 or fp32; auto takes bf16 where the hardware has it.")] = "auto"
    learning_rate: Annotated[Rate, doc("Adam's rate at the start.")] = 1e-3
    batch_size: Annotated[Count, doc("Chunks in each gradient step.")] = 256
    updates_per_chunk: Annotated[Rate, doc("Gradient steps for each chunk played.")] = 0.1
    replay_size: Annotated[Count, doc("Chunks kept in replay.")] = 200_000
    target_rate: Annotated[Fraction, doc("How far the target critics move towards the critics at each step.")] = 0.05
    foresight: Annotated[Amount, doc("Weight of the critics' second task: predicting how the features change.")] = 0.1


_SMALL_CHANGE = 0.05  # of a feature's spread; larger ones count by their logarithm


class BestOfNLearning(Method):
    config: Config
    policy: BestOfN

    def __init__(self, base: SteerablePolicy, config: Config, sim_state_size: int) -> None:
        super().__init__()
        self.config, self.policy = config, BestOfN(base, config)
        self.loop = OffPolicy(config.batch_size, config.updates_per_chunk, config.replay_size)
        self.targets = copy.deepcopy(self.policy.critics).requires_grad_(False)
        self.to(base.device)
        self.optimizer = torch.optim.Adam(self.policy.critics.parameters(), fused=True)

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy = self.policy
        state, features = encoded["state"], encoded["features"]
        candidates = policy.propose(encoded, policy.noise(observation))
        chunks = policy.best(features, candidates)
        kept = candidates[:, :, : policy.timing.execute].half()  # most of replay's size
        return policy.normalizer.to_robot(chunks, state), {"features": features, "candidates": kept}

    def update(self, batch: Transitions, progress: float) -> dict[str, float]:
        policy = self.policy
        before, after = batch.memo["features"], batch.next_memo["features"]
        with torch.no_grad():
            # The critics choose and the targets judge, so that one network's errors are not also rewarded by it.
            chosen = policy.best(after, batch.next_memo["candidates"].float())
            next_value = policy.judge(self.targets, after, chosen[:, None])[:, 0, :, 0].sigmoid().mean(-1)
            target = (batch.reward + batch.discount * next_value).clamp(0, 1)
        outputs = policy.judge(policy.critics, before, batch.action[:, None])[:, 0]
        logits, foreseen = outputs[..., 0], outputs[..., 1:]
        change = torch.asinh((after - before)[:, None, : policy.normalizer.state_size] / _SMALL_CHANGE)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, target[:, None].expand_as(logits))
        loss = loss + self.config.foresight * nn.functional.smooth_l1_loss(
            foreseen, change.expand_as(foreseen), beta=0.2
        )
        self.optimizer.param_groups[0]["lr"] = self.config.learning_rate * (1 - 0.9 * progress)
        self.optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.targets.parameters()], [*policy.critics.parameters()], self.config.target_rate)
        return {"value": float(target.mean()), "value_loss": float(loss.detach())}
