"""Chooses among several of a frozen policy's samples."""

import math
from abc import abstractmethod

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.policy.base import SteerablePolicy, Wrapper, decoder_inputs, repeated
from robopolicy.policy.layers import Ensemble
from robopolicy.policy.normalizer import Normalizer
from robopolicy.policy.stages import Stage, Tensors, run_stages
from robopolicy.policy.wrappers.residual import Corrector, ResidualConfig

_FREQUENCIES = (3.0, 9.0, 27.0)  # radians for each spread of the state


class Choosing(Wrapper):
    """The first candidate is the base's own choice, and untrained critics score all alike, so it starts as the base."""

    def __init__(self, base: SteerablePolicy, candidates: int) -> None:
        super().__init__(base)
        self.noise_shape, self.temperature = (candidates, *base.noise_shape), 1.0

    @abstractmethod
    def choose(self, given: Tensors, candidates: Tensor) -> Tensor:
        """One of each row's candidates (B, N, H, A). What is `given` has a row for each candidate."""

    def decoding_stages(self) -> list[Stage]:
        def choose(given: Tensors) -> Tensors:
            once = {name: values[:: self.noise_shape[0]] for name, values in decoder_inputs(given).items()}
            return once | {"chunks": self.choose(given, self._grouped(given["chunks"]))}

        return [*self._proposing_stages(), Stage("refinement", choose)]

    def propose(self, encoded: Tensors, noise: Tensor) -> Tensor:
        """The candidates: normalised chunks (B, N, H, A)."""
        return self._grouped(run_stages(self._proposing_stages(), encoded | {"noise": noise})["chunks"])

    def spread(self, given: Tensors) -> Tensors:
        """A row for each candidate."""
        noise = given["noise"].flatten(2)[..., : math.prod(self.base.noise_shape)]
        noise = torch.cat([self.base.temperature * noise[:, :1], noise[:, 1:]], dim=1)
        return repeated(given, self.noise_shape[0]) | {"noise": noise.reshape(-1, *self.base.noise_shape)}

    def _proposing_stages(self) -> list[Stage]:
        return [Stage("candidates", self.spread), *self.base.decoding_stages()]

    def _grouped(self, chunks: Tensor) -> Tensor:
        return chunks.reshape(-1, self.noise_shape[0], *chunks.shape[1:])


def highest(candidates: Tensor, scores: Tensor) -> Tensor:
    """Of candidates (B, N, K, A), each row's with the highest of scores (B, N); the first of equals."""
    return candidates.gather(1, scores.argmax(1).view(-1, 1, 1, 1).expand(-1, 1, *candidates.shape[2:]))[:, 0]


class ChunkInputs(nn.Module):
    """What a critic inside a policy is shown of features that begin with the state, and of the executed steps."""

    frequencies: Tensor

    def __init__(self, normalizer: Normalizer, feature_size: int, steps: int) -> None:
        super().__init__()
        self._normalizer, self._feature_size, self._steps = (normalizer,), feature_size, steps
        self.register_buffer("frequencies", torch.tensor(_FREQUENCIES), persistent=False)
        actions = normalizer.follows.shape[1]
        targets = (steps + 1) // 2 * actions
        self.size = feature_size + steps * actions + targets + 2 * len(_FREQUENCIES) * (normalizer.state_size + targets)

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """(B, F) and (B, M, K, A) to (B, M, size)."""
        (normalizer,), steps = self._normalizer, self._steps
        each, chunks = features[:, None, : self._feature_size].expand(-1, chunks.shape[1], -1), chunks[:, :, :steps]
        targets = normalizer.targets(chunks, features)[:, :, (steps - 1) % 2 :: 2].flatten(2)
        # Candidates differ by a fiftieth of the workspace, which a plain network is very slow to tell apart.
        places = torch.cat([each[..., : normalizer.state_size], targets], dim=2)
        phases = (places[..., None] * self.frequencies).flatten(2)
        return torch.cat([each, chunks.flatten(2), targets, phases.sin() / 2, phases.cos() / 2], dim=2)


class BestOfNConfig(msgspec.Struct, frozen=True, kw_only=True):
    width: int
    depth: int
    candidates: int
    critics: int
    relative: bool = False  # whether critics see the samples' mean, and how each candidate departs from it
    reach: float = 0.0  # of an editor, as in `ResidualConfig`; 0 for none


class BestOfN(Choosing):
    """Executes the candidate that its critics score highest. With an editor, each sample's edit is a candidate too.

    A critic's first output is the logit of the discounted chance of success. The rest foresee the change in the state.
    """

    kind = "best-of-n"
    config: BestOfNConfig

    def __init__(self, base: SteerablePolicy, config: BestOfNConfig) -> None:
        super().__init__(base, config.candidates)
        self.config = config
        self.critic_inputs = ChunkInputs(self.normalizer, self.feature_size, self.timing.execute)
        outputs, departures = 1 + self.normalizer.state_size, config.relative * (self.joined_size - self.feature_size)
        self.critics = Ensemble(
            config.critics, self.critic_inputs.size + departures, config.width, config.depth, outputs
        )
        editing = ResidualConfig(width=config.width, depth=config.depth, reach=config.reach, stochastic=True)
        self.editor = Corrector(self, editing) if config.reach else None

    def choose(self, given: Tensors, candidates: Tensor) -> Tensor:
        features, usual = given["features"][:: self.noise_shape[0]], self.usual(candidates)
        if self.editor:
            edits = self.editor.corrected(features[:, None].expand(-1, candidates.shape[1], -1), candidates)
            candidates = torch.cat([candidates, edits], dim=1)
        return self.best(self.critics, features, candidates, usual)

    def best(self, critics: Ensemble, features: Tensor, candidates: Tensor, usual: Tensor) -> Tensor:
        return highest(candidates, critics(self.shown(features, candidates, usual))[..., 0].mean(0))

    def usual(self, samples: Tensor) -> Tensor:
        """(B, execute, A)."""
        return samples[:, :, : self.timing.execute].mean(1)

    def shown(self, features: Tensor, chunks: Tensor, usual: Tensor) -> Tensor:
        """The critics' inputs, for chunks (B, M, K, A)."""
        if not self.config.relative:
            return self.critic_inputs(features, chunks)  # type: ignore[no-any-return]
        known = self.critic_inputs(features, usual[:, None]).expand(-1, chunks.shape[1], -1)
        return torch.cat(
            [known, self.normalizer.departure(chunks[:, :, : self.timing.execute] - usual[:, None])], dim=2
        )
