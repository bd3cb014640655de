"""Re-ranks any policy's samples with a critic that owes nothing to it, and so can be moved to another."""

import math

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.contracts import Timing
from robopolicy.errors import UserError
from robopolicy.policy.base import CONTEXT, SteerablePolicy, Wrapper
from robopolicy.policy.encoders.estimator import Estimator
from robopolicy.policy.layers import Ensemble
from robopolicy.policy.normalizer import Normalizer
from robopolicy.policy.stages import Tensors, camera_frames
from robopolicy.policy.wrappers.choosing import Choosing, ChunkInputs, highest
from robopolicy.spec import Spec, require_match
from robopolicy.words import SKETCH_SIZE

_SIDE = 64  # pixels; larger images are shrunk to this
_SEEN, _STATE, _LOTS = (f"{CONTEXT}judge.{name}" for name in ("features", "state", "lots"))


class RankedConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: int
    depth: int
    critics: int
    candidates: int
    softness: float  # V-GPS's beta, in units of value; 0 takes the best
    steps: int  # of each chunk that are judged
    angles: tuple[int, ...]
    scene_size: int  # of what it makes of the images
    instructions: tuple[str, ...]  # a few of those that it learned from, if it reads them


class Judge(nn.Module):
    """Scores chunks in robot units from the newest frame and the instruction, by its own scales and its own CNN."""

    def __init__(self, spec: Spec, config: RankedConfig) -> None:
        super().__init__()
        self.normalizer = Normalizer(spec, Timing(1, config.steps, config.steps), config.angles)
        self._reads, self._steps, state_size = bool(config.instructions), config.steps, self.normalizer.state_size
        self._sizes = {name: (min(rows, _SIDE), min(columns, _SIDE)) for name, (rows, columns) in spec.cameras.items()}
        meaning, small = slice(state_size, state_size + SKETCH_SIZE * self._reads), {"cameras": self._sizes}
        self.estimator = None
        if spec.cameras:
            self.estimator = Estimator(msgspec.structs.replace(spec, **small), state_size, meaning, config.scene_size)
        self.feature_size = meaning.stop + config.scene_size * bool(spec.cameras)
        self.critic_inputs = ChunkInputs(self.normalizer, self.feature_size, config.steps)
        self.critics = Ensemble(config.critics, self.critic_inputs.size, config.width, config.depth, 1 + state_size)

    def glimpse(self, tensors: Tensors) -> Tensors:
        """All that it needs of `graph_inputs`: `state`, the `known` features, and small `images.<n>`."""
        state = tensors["state"][:, -1:]
        known = [self.normalizer.state_features(state), *([tensors["sketch"]] if self._reads else [])]
        frames = enumerate(zip(camera_frames(tensors), self._sizes.values(), strict=True))
        images = {f"images.{number}": _shrunk(pixels[:, -1:], size) for number, (pixels, size) in frames}
        return {"state": state, "known": torch.cat(known, dim=1), **images}

    def features(self, glimpse: Tensors) -> Tensor:
        known = glimpse["known"]
        return torch.cat([known, self.estimator(known, camera_frames(glimpse))], dim=1) if self.estimator else known

    def to_unit(self, chunks: Tensor, state: Tensor) -> Tensor:
        return self.normalizer.to_unit(chunks[:, : self._steps], state)


class Ranked(Choosing):
    kind = "ranked"
    config: RankedConfig

    def __init__(self, base: SteerablePolicy, config: RankedConfig) -> None:
        super().__init__(base, config.candidates)
        self.config, self.judge = config, Judge(self.spec, config)
        if config.instructions and self.spec.instructions is None:
            self.spec = msgspec.structs.replace(self.spec, instructions=config.instructions)
        self.noise_shape = (config.candidates, math.prod(base.noise_shape) + 1)  # The last draws lots among them.

    def encode(self, tensors: Tensors) -> Tensors:
        glimpse = self.judge.glimpse(tensors)
        return self.base.encode(tensors) | {_SEEN: self.judge.features(glimpse), _STATE: glimpse["state"].clone()}

    def spread(self, given: Tensors) -> Tensors:
        return super().spread(given) | {_LOTS: given["noise"][..., -1].flatten()}

    def choose(self, given: Tensors, candidates: Tensor) -> Tensor:
        judge, count = self.judge, candidates.shape[1]
        chunks = judge.to_unit(self.normalizer.to_robot(candidates.flatten(0, 1), given[_STATE]), given[_STATE])
        inputs = judge.critic_inputs(given[_SEEN][::count], chunks.reshape(-1, count, *chunks.shape[1:]))
        logits = judge.critics(inputs)[..., 0].mean(0)
        if not self.config.softness:
            return highest(candidates, logits)
        return highest(candidates, softened(logits.sigmoid(), given[_LOTS].view(-1, count), self.config.softness))


def with_judge_of(other: SteerablePolicy, base: SteerablePolicy, candidates: int, softness: float) -> Ranked:
    """Rank the samples of `base` with the judge that is in `other`."""
    while isinstance(other, Wrapper) and not isinstance(other, Ranked):
        other = other.base
    if not isinstance(other, Ranked):
        raise UserError("--critic needs a run of vgps or hume that beat its base, and this one holds no critic.")
    require_match(other.spec, "The critic", base.spec, "the policy")
    if list(other.spec.cameras.items()) != list(base.spec.cameras.items()) or base.timing.horizon < other.config.steps:
        raise UserError(
            f"The critic needs a policy with the cameras {other.spec.cameras} and chunks of {other.config.steps} steps "
            f"or more. This one has {base.spec.cameras} and {base.timing.horizon}."
        )
    ranked = Ranked(base, msgspec.structs.replace(other.config, candidates=candidates, softness=softness))
    ranked.judge = other.judge
    return ranked.to(other.device)


def softened(values: Tensor, noise: Tensor, softness: float) -> Tensor:
    """Scores whose highest is a draw from softmax(values / softness), given standard normal noise: the Gumbel trick."""
    share = ((1 + torch.erf(noise / 2**0.5)) / 2).clamp(1e-7, 1 - 1e-7)
    return values - softness * (-share.log()).log()


def _shrunk(frames: Tensor, size: tuple[int, int]) -> Tensor:
    if tuple(frames.shape[2:4]) == size:
        return frames
    return nn.functional.adaptive_avg_pool2d(frames[:, 0].movedim(3, 1).float(), size).movedim(1, 3)[:, None].byte()
