"""PPO on a correction to each chunk of a frozen policy.

It follows ResiP (arXiv 2407.16677) in freezing the base and starting the correction at zero. It departs from it in
correcting once a chunk instead of once a control step, in bounding the correction, in bootstrapping after a time-out,
and in giving the value network the simulator's state.
"""

import math
from typing import Annotated

import torch
from torch import Tensor, nn

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.compute import Precision
from robopolicy.policy.layers import Standardizer, mlp
from robopolicy.policy.method import Memo, Method, OnPolicy, Transitions
from robopolicy.policy.wrappers import Residual, ResidualConfig
from robopolicy.recipes import Count, Fraction, Rate, doc


class Config(ResidualConfig, frozen=True, kw_only=True):
    env_steps: Annotated[Count, doc("Control steps to learn from.")] = 2_000_000
    num_envs: Annotated[Count, doc("Environments simulated at once.")] = 256
    gamma: Annotated[Fraction, doc("Discount for each control step.")] = 0.995
    precision: Annotated[Precision, doc("auto, bf16 or fp32; auto takes bf16 where the hardware has it.")] = "auto"
    learning_rate: Annotated[Rate, doc("Adam's rate at the start.")] = 5e-4
    rounds: Annotated[Count, doc("Chunks that each environment plays between updates.")] = 16
    epochs: Annotated[Count, doc("Passes over each batch.")] = 6
    batch_size: Annotated[Count, doc("Chunks in each gradient step.")] = 512
    trace: Annotated[Fraction, doc("GAE's lambda, for each chunk.")] = 0.7
    clip: Annotated[Fraction, doc("PPO's bound on the change in a correction's probability.")] = 0.2
    exploration: Annotated[Rate, doc("Noise on corrections at the start, in the units of --reach.")] = 0.2
    final_exploration: Annotated[Rate, doc("The same at the end.")] = 0.1


class ResidualPPO(Method):
    config: Config
    policy: Residual
    noise_scale: Tensor
    fitted: Tensor

    def __init__(self, base: SteerablePolicy, config: Config, sim_state_size: int) -> None:
        super().__init__()
        self.config, self.policy, self.loop = config, Residual(base, config), OnPolicy(config.rounds)
        critic_size = self.policy.input_size + sim_state_size
        self.standardize = Standardizer(critic_size)
        self.value = mlp(critic_size, config.width, config.depth, 1)
        self.register_buffer("noise_scale", torch.tensor(config.exploration))
        self.register_buffer("fitted", torch.tensor(False))
        self.to(base.device)
        self.optimizer = torch.optim.Adam([*self.policy.actor.parameters(), *self.value.parameters()], fused=True)

    def act(self, observation: Observation) -> tuple[Tensor, Memo]:
        policy = self.policy
        state, features = policy.perceive(observation)
        chunks = policy.base.decode(features, policy.noise(observation))
        inputs = policy.inputs(features, chunks)
        mean = policy.actor(inputs).float()
        correction = mean + self.noise_scale * torch.randn_like(mean)
        assert observation.sim_state is not None
        memo = {
            "inputs": inputs,
            "sim_state": policy.tensor(observation.sim_state),
            "correction": correction,
            "noise_scale": self.noise_scale.expand(len(mean), 1).clone(),
            "log_probability": _log_probability(correction, mean, self.noise_scale),
        }
        return policy.normalizer.to_robot(policy.corrected(chunks, correction), state), memo

    def update(self, batch: Transitions, progress: float) -> dict[str, float]:
        config, memo = self.config, {name: value.flatten(0, 1) for name, value in batch.memo.items()}
        if not self.fitted:
            self.standardize.fit(_critic_inputs(memo), floor=1e-3)
            self.fitted.fill_(True)
        seen = self.standardize(_critic_inputs(memo))
        with torch.no_grad():
            value = self._value(seen).view_as(batch.reward)
            next_value = self._value(self.standardize(_critic_inputs(batch.next_memo)))
            advantage = advantages(batch, value, next_value, config.trace).flatten()
            target = (advantage + value.flatten()).clamp(0, 1)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        self.optimizer.param_groups[0]["lr"] = config.learning_rate * (1 - 0.9 * progress)
        for _ in range(config.epochs):
            for rows in torch.randperm(len(seen), device=seen.device).split(config.batch_size):
                mean = self.policy.actor(memo["inputs"][rows]).float()
                logit = self.value(seen[rows]).float()[:, 0]
                log_probability = _log_probability(memo["correction"][rows], mean, memo["noise_scale"][rows])
                log_ratio = log_probability - memo["log_probability"][rows]
                ratio = log_ratio.exp()
                clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
                actor_loss = -torch.minimum(ratio * advantage[rows], clipped * advantage[rows]).mean()
                value_loss = nn.functional.binary_cross_entropy_with_logits(logit, target[rows])
                self.optimizer.zero_grad()
                (actor_loss + value_loss).backward()  # type: ignore[no-untyped-call]
                nn.utils.clip_grad_norm_(self.policy.actor.parameters(), 1.0)
                self.optimizer.step()
        self.noise_scale.fill_(config.exploration * math.pow(config.final_exploration / config.exploration, progress))
        return {
            "value": float(value.mean()),
            "value_loss": float(value_loss.detach()),
            "kl": float((ratio - 1 - log_ratio).detach().mean()),
            "correction": float(mean.detach().square().mean().sqrt()),
        }

    def _value(self, standardized: Tensor) -> Tensor:
        """Success is the only reward and it ends the episode, so a value lies between 0 and 1."""
        return self.value(standardized).float().sigmoid()[..., 0]  # type: ignore[no-any-return]


def advantages(batch: Transitions, value: Tensor, next_value: Tensor, trace: float) -> Tensor:
    """GAE over (rounds, environments). The trace stops at every episode's end; a time-out still bootstraps."""
    advantage = batch.reward + batch.discount * next_value - value
    carried = trace * batch.discount * ~batch.ended
    for round_ in reversed(range(len(advantage) - 1)):
        advantage[round_] += carried[round_] * advantage[round_ + 1]
    return advantage


def _critic_inputs(memo: Memo) -> Tensor:
    return torch.cat([memo["inputs"], memo["sim_state"]], dim=-1)


def _log_probability(correction: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Up to a constant, which cancels in a ratio at the same scale."""
    return -0.5 * ((correction - mean) / scale).square().sum(-1)
