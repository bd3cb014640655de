"""An off-policy residual: an actor climbs a critic's gradient to correct each chunk of a frozen policy.

It follows ResFiT (arXiv 2509.19301) in freezing the base, starting the correction at zero, scoring the summed action
and warming the critic up first. It departs from it in correcting once a chunk instead of once a control step, in using
one critic and no demonstrations, and in using the simulator's state: the critic sees it, and the actor's estimator is
trained to predict it from the cameras. The actor itself sees only cameras and joints.
"""

import copy
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor, nn

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.compute import Precision
from robopolicy.policy.layers import RunningStandardizer, mlp
from robopolicy.policy.method import Memo, Method, OffPolicy, Patience, Transitions
from robopolicy.policy.stages import Tensors, camera_frames
from robopolicy.policy.wrappers import Residual, ResidualConfig
from robopolicy.recipes import Count, Fraction, Rate, doc


class Config(ResidualConfig, frozen=True, kw_only=True):
    env_steps: Annotated[Count, doc("Control steps to learn from.")] = 1_500_000
    num_envs: Annotated[Count, doc("Environments simulated at once.")] = 128
    patience: Patience = 0.0
    gamma: Annotated[Fraction, doc("Discount for each control step.")] = 0.99
    precision: Annotated[Precision, doc("auto, bf16 or fp32; auto takes bf16 where the hardware has it.")] = "auto"
    learning_rate: Annotated[Rate, doc("The critic's rate at the start.")] = 1e-3
    batch_size: Annotated[Count, doc("Chunks in each gradient step.")] = 256
    updates_per_chunk: Annotated[Rate, doc("Gradient steps for each chunk played.")] = 0.08
    replay_size: Annotated[Count, doc("Chunks kept in replay.")] = 200_000
    target_rate: Annotated[Fraction, doc("How far the target critic moves towards the critic at each step.")] = 0.05
    actor_rate: Annotated[Rate, doc("The actor's learning rate at the start.")] = 3e-4
    warm_up: Annotated[Fraction, doc("Share of the budget before the actor begins to learn.")] = 0.05
    restraint: Annotated[Rate, doc("Penalty on the size of corrections at the start, when the critic knows least.")] = (
        2.0
    )
    final_restraint: Annotated[Rate, doc("The same at the end.")] = 0.1
    exploration: Annotated[Rate, doc("Noise on corrections at the start, in the units of --reach.")] = 0.25
    final_exploration: Annotated[Rate, doc("The same at the end.")] = 0.12
    estimator_rate: Annotated[Rate, doc("The estimator's learning rate at the start.")] = 4e-3
    estimator_steps: Annotated[Count, doc("Its gradient steps each round at the start; they fall to one.")] = 5


_ESTIMATOR_BATCH = 64
_RECENT_BYTES = 300_000_000  # of images kept for the estimator
_SMOOTHING = 0.1  # noise on the next correction, so that the target does not rest on a spike of the critic


class ResidualLearning(Method):
    config: Config
    policy: Residual
    progress: Tensor
    updates: Tensor

    def __init__(self, base: SteerablePolicy, config: Config, sim_state_size: int) -> None:
        super().__init__()
        self.config = config
        self.policy = policy = Residual(base, config, sim_state_size)
        frame_bytes = sum(3 * base.timing.history * rows * columns for rows, columns in base.spec.cameras.values())
        recent = max(config.num_envs, _RECENT_BYTES // frame_bytes) if frame_bytes else 0
        self.loop = OffPolicy(config.batch_size, config.updates_per_chunk, config.replay_size, recent)
        self.standardize = RunningStandardizer(sim_state_size)
        self._state_size = base.normalizer.state_size
        action_size = policy.joined_size - policy.feature_size
        self.critic = mlp(sim_state_size + self._state_size + action_size, config.width, config.depth, 1)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("progress", torch.zeros(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.to(base.device)
        learners = [self.critic, policy.actor, *filter(None, [policy.estimator])]
        self.optimizer = torch.optim.Adam(
            [{"params": part.parameters()} for part in learners], betas=(0.9, 0.99), fused=True
        )

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        policy, config = self.policy, self.config
        state, features = encoded["state"], encoded["features"]
        chunks = policy.base.decode(encoded, policy.noise(observation))
        correction = policy.correction(features, chunks)
        noise_scale = _between(config.exploration, config.final_exploration, float(self.progress))
        explored = policy.corrected(chunks, correction + noise_scale * torch.randn_like(correction))
        assert observation.sim_state is not None
        memo = {
            "features": features,
            "chunks": chunks[:, : policy.timing.execute],
            "sim_state": policy.tensor(observation.sim_state),
        }
        if self.progress < config.warm_up:
            self.standardize.observe(memo["sim_state"])
        return policy.normalizer.to_robot(explored, state), memo

    def update(self, batch: Transitions, progress: float) -> dict[str, float]:
        policy, config = self.policy, self.config
        self.progress.fill_(progress)
        self.updates += 1
        with torch.no_grad():
            after = batch.next_memo
            correction = policy.correction(after["features"], after["chunks"])
            next_action = policy.corrected(after["chunks"], correction + _SMOOTHING * torch.randn_like(correction))
            next_value = self.target(self._critic_inputs(after, next_action)).float().sigmoid()[:, 0]
            target = (batch.reward + batch.discount * next_value).clamp(0, 1)
        logit = self.critic(self._critic_inputs(batch.memo, batch.action)).float()[:, 0]
        value_loss = nn.functional.binary_cross_entropy_with_logits(logit, target)
        self._descend(value_loss, 0, config.learning_rate * (1 - 0.9 * progress))
        with torch.no_grad():
            torch._foreach_lerp_([*self.target.parameters()], [*self.critic.parameters()], config.target_rate)
        metrics = {"value": float(target.mean()), "value_loss": float(value_loss.detach())}

        if progress >= config.warm_up and self.updates % 2 == 0:
            correction = policy.correction(batch.memo["features"], batch.memo["chunks"])
            # The logit, unlike the probability, still has a slope where failure or success is nearly certain.
            logit = self.critic(self._critic_inputs(batch.memo, policy.corrected(batch.memo["chunks"], correction)))
            size = correction.square().mean()
            restraint = _between(config.restraint, config.final_restraint, progress**0.5)
            self._descend(restraint * size - logit.float().mean(), 1, config.actor_rate * (1 - 0.9 * progress))
            metrics["correction"] = float(size.detach().sqrt())
        return metrics

    def study(self, draw: Callable[[int], Memo], progress: float) -> dict[str, float]:
        """Regress the estimator on the simulator's state: hard at first, since the actor needs it, then lightly."""
        policy, config = self.policy, self.config
        assert policy.estimator is not None
        for _ in range(max(1, round(config.estimator_steps * (1 - progress / 0.2)))):
            seen = draw(_ESTIMATOR_BATCH)
            estimate = policy.estimator(seen["features"], camera_frames(seen))
            loss = nn.functional.smooth_l1_loss(estimate, self.standardize(seen["sim_state"]), beta=0.05)
            self._descend(loss, 2, config.estimator_rate * (1 - 0.9 * progress) ** 2)
        return {"estimator_loss": float(loss.detach())}

    def _critic_inputs(self, memo: Memo, action: Tensor) -> Tensor:
        state = memo["features"][:, : self._state_size]
        return torch.cat([self.standardize(memo["sim_state"]), state, action.flatten(1)], dim=1)

    def _descend(self, loss: Tensor, group: int, rate: float) -> None:
        """One step on one network. The others get no gradient, so the optimizer passes over them."""
        settings = self.optimizer.param_groups[group]
        settings["lr"] = rate
        self.optimizer.zero_grad()
        loss.backward(inputs=settings["params"])  # type: ignore[no-untyped-call]
        self.optimizer.step()


def _between(first: float, last: float, progress: float) -> float:
    return first * (last / first) ** progress  # type: ignore[no-any-return]
