"""Corrects a frozen policy at every control step. `robopolicy.reflex` runs the same network in the executor."""

import msgspec
import torch
from torch import Tensor

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation
from robopolicy.policy.base import CONTEXT, SteerablePolicy, Wrapper
from robopolicy.policy.layers import mlp
from robopolicy.policy.stages import Stage, Tensors
from robopolicy.reflex import MOST_MOTION, Reflex

_START = f"{CONTEXT}start"
_STATE_SHARE = 0.2  # of its spread: how far a state value that no action follows is taken to move in a chunk


class ReflexiveConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: int
    depth: int
    reach: float  # the largest correction, in spreads of the demonstrated motion over one chunk


class Reflexive(Wrapper):
    """Its network sees the newest state, the action that is due, and the features from which the chunk was planned.

    Wrapped again, it loses its reflex, and keeps the corrections that its chunks foresee.
    """

    kind = "reflexive"
    config: ReflexiveConfig

    def __init__(self, base: SteerablePolicy, config: ReflexiveConfig) -> None:
        super().__init__(base)
        self.config, actions = config, len(self.spec.action)
        self.input_size = self.feature_size + 2 * actions + 1 + len(self.spec.state)
        self.actor = mlp(self.input_size, config.width, config.depth, actions)

    @property
    def reach(self) -> Tensor:
        """(A,), in robot units."""
        return self.config.reach * self.normalizer.chunk.scale[self.timing.execute - 1]

    @property
    def reflex(self) -> Reflex:
        """A copy, which later training does not change."""
        tensors = self._motion_scale(), self.reach, *self.actor.parameters()
        motion_scale, reach, *layers = (each.detach().cpu().numpy().copy() for each in tensors)
        return Reflex(motion_scale, reach, tuple(layers))

    @torch.no_grad()
    def plan(self, observation: Observation) -> Floats:
        encoded = self.perceive(observation)
        return self.planned(encoded, self.base.decode(encoded, self.noise(observation))).cpu().numpy()

    def planned(self, encoded: Tensors, chunks: Tensor) -> Tensor:
        """The base's chunks as plans, as `Reflex` takes them."""
        foreseen = self._foresee(encoded | {"chunks": chunks})
        return torch.cat([self.normalizer.to_robot(foreseen["chunks"], encoded[_START]), foreseen["cues"]], dim=2)

    def encode(self, tensors: Tensors) -> Tensors:
        return self.base.encode(tensors) | {_START: tensors["state"][:, -1:].clone()}

    def decoding_stages(self) -> list[Stage]:
        return [*self.base.decoding_stages(), Stage("refinement", self._foresee)]

    def cues(self, features: Tensor, chunks: Tensor) -> Tensor:
        """For each of K <= H steps: the features, its action, the last executed one, and how far along it is."""
        count, steps, execute = len(chunks), chunks.shape[1], self.timing.execute
        along = (torch.arange(steps, device=chunks.device) / execute).clamp(max=1)[None, :, None].expand(count, -1, -1)
        whole = torch.cat([features[:, : self.feature_size], chunks[:, execute - 1]], dim=1)
        return torch.cat([whole[:, None].expand(-1, steps, -1), chunks, along], dim=2)

    def inputs_at(self, cues: Tensor, start: Tensor, states: Tensor) -> Tensor:
        """The network's, where the state is `states` (B, K, S), in a chunk planned from `start` (B, 1, S)."""
        return torch.cat([cues, ((states - start) / self._motion_scale()).clamp(-MOST_MOTION, MOST_MOTION)], dim=2)

    def correction(self, inputs: Tensor) -> Tensor:
        """From -1 to 1, in units of `reach`."""
        return self.actor(inputs).float().tanh()  # type: ignore[no-any-return]

    def _foresee(self, given: Tensors) -> Tensors:
        normalizer, chunks, start = self.normalizer, given["chunks"], given[_START]
        cues, leads = self.cues(given["features"], chunks), chunks * normalizer.chunk.scale + normalizer.chunk.mean
        # A joint is taken to have moved as far as the step's goal has moved from the first goal.
        moved = ((leads - leads[:, :1])[:, :, None] * normalizer.follows).sum(3)
        foreseen = self.reach * self.correction(self.inputs_at(cues, start, start + moved))
        cues = torch.cat([foreseen, start.expand(-1, chunks.shape[1], -1), cues], dim=2)
        return {"chunks": chunks + foreseen / normalizer.chunk.scale, "cues": cues}

    def _motion_scale(self) -> Tensor:
        normalizer = self.normalizer
        followed = (normalizer.follows * normalizer.chunk.scale[self.timing.execute - 1]).sum(1)
        return torch.where(followed > 0, followed, _STATE_SHARE * normalizer.state_spread())
