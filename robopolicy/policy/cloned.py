"""The policy that behaviour cloning trains: an encoder and a head."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from robopolicy.contracts import Timing
from robopolicy.errors import UserError, look_up
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.config import ClonedConfig
from robopolicy.policy.draws import Draws, Jitter
from robopolicy.policy.encoders.encoder import Encoder
from robopolicy.policy.encoders.published import Publisher
from robopolicy.policy.heads import HEADS
from robopolicy.policy.heads.bodies import make_body
from robopolicy.policy.layers import Standardizer
from robopolicy.policy.migration import rename_policy_tensors
from robopolicy.policy.normalizer import Normalizer
from robopolicy.policy.stages import Stage, Tensors
from robopolicy.spec import Spec
from robopolicy.words import TOKENIZER, Words

_VISION_NOISE_SHARE = 0.25
_LEAST_SPREAD = 1e-3  # of the simulator's state


class ClonedPolicy(SteerablePolicy):
    kind = "cloned"
    config: ClonedConfig
    words: Words | None

    def __init__(self, spec: Spec, config: ClonedConfig, publisher: Publisher, words: Words | None) -> None:
        super().__init__()
        if not set(config.angles) <= set(range(len(spec.state))):
            raise UserError(f"angles is {list(config.angles)}, but the state has positions 0 to {len(spec.state) - 1}.")
        head = look_up("head", config.head, HEADS)
        self.spec, self.config, self.temperature, self.words = spec, config, config.temperature, words
        self.timing = Timing(config.history, config.horizon, config.execute)
        self.normalizer = Normalizer(spec, self.timing, config.angles)
        self.encoder = Encoder(spec, config, publisher)
        self.arguments, self.has_side_cnn = {"published": publisher.known}, config.side_cnn
        state_size = self.normalizer.state_size
        self.feature_size = state_size + self.encoder.size + 2 * len(spec.sim_state)
        self.sim_state = Standardizer(len(spec.sim_state)) if spec.sim_state else None
        self.meaning = slice(state_size, state_size + self.encoder.meaning_size)
        language_model = self.encoder.give_up_language_model() if config.body == "language-model" else None
        body = partial(make_body, config, self.feature_size, language_model)
        self.head = head(config, len(spec.action), body, self.meaning)
        self.noise_shape = self.head.noise_shape
        self.register_load_state_dict_pre_hook(rename_policy_tensors)  # type: ignore[no-untyped-call]

    @classmethod
    def read(cls, spec: Spec, config: ClonedConfig, folder: Path, published: Mapping[str, Any] = {}) -> Self:
        """The policy of a run, still without its weights. Nothing is downloaded."""
        words = None if spec.instructions is None else Words.read(folder / TOKENIZER)
        return cls(spec, config, Publisher(weights=False, known=published), words)

    def write_files(self, folder: Path) -> None:
        if self.words:
            self.words.write(folder)

    def fit(self, state: Tensor, chunks: Tensor, sim_state: Tensor | None = None) -> None:
        """Take the scales of states (B, T, S) and of the chunks (B, H, A) that followed them."""
        if self.sim_state and sim_state is not None:
            self.sim_state.fit(sim_state, _LEAST_SPREAD)
        self.normalizer.fit(state, chunks)
        self.head.fit(self.normalizer.to_unit(chunks, state))

    def pretrained_parts(self) -> list[nn.Module]:
        return self.encoder.pretrained_parts() + ([self.head.body.blocks] if self.head.body.large else [])

    def share(self, other: "ClonedPolicy") -> None:
        """Use, in place of its own, the parts of `other` that do not depend on the robot."""
        self.encoder.share(other.encoder)
        self.head.body.blocks = other.head.body.blocks

    def looking_stages(self) -> list[Stage]:
        stage = Stage("backbone", lambda given: {"looked": self.encoder.look(given)}, large=self.config.has_backbone)
        return [stage] if self.encoder.pretrained_parts() else []

    def encode(self, tensors: Tensors, jitter: Jitter = lambda tokens: tokens) -> Tensors:
        features, context = self.encoder(tensors, jitter)
        features += [self.sim_state.with_magnified(tensors["sim_state"])] if self.sim_state else []
        return {"features": torch.cat([self.normalizer.state_features(tensors["state"]), *features], dim=1), **context}

    def decoding_stages(self) -> list[Stage]:
        return self.head.stages()

    def loss(self, tensors: Tensors, chunks: Tensor, draws: Draws, feature_noise: float, token_noise: float) -> Tensor:
        """Each sample's loss (B,), for chunks in robot units. `tensors` may hold what was `looked` at beforehand."""
        if self.encoder.pretrained_parts() and "looked" not in tensors:
            tensors = tensors | {"looked": self.encoder.look(tensors)}
        encoded = self.encode(tensors, draws.jitter(token_noise))
        encoded["features"] = blurred(encoded["features"], self.normalizer.state_size, feature_noise, draws)
        losses = self.head.loss(encoded, self.normalizer.to_unit(chunks, tensors["state"]), draws)
        return losses.view(-1, len(chunks)).mean(0)


def blurred(features: Tensor, state_size: int, amount: float, draws: Draws) -> Tensor:
    """More of the noise is on the state, so that a head cannot tell episodes apart by their joints."""
    noise = amount * draws.once.normal(features.shape[1])
    return features + torch.cat([noise[:, :state_size], _VISION_NOISE_SHARE * noise[:, state_size:]], dim=1)
