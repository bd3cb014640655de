"""The networks inside heads: from features, slots (B, N, inputs) and a time (B, 1) to (B, N, outputs)."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from robopolicy.policy.config import ClonedConfig
from robopolicy.policy.stages import Tensors
from robopolicy.policy.transformer import (
    PREFIX,
    PRESENT,
    LanguageModel,
    Memory,
    SmallTransformer,
    causal_mask,
    positions,
)

_FREQUENCIES = 4
_CONDITION, _PREFIX, _PRESENT = "body.condition", "body.prefix", "body.present"


class Body(nn.Module, ABC):
    blocks: nn.Module  # the part that does not depend on the robot
    frequencies: Tensor
    large = False  # whether `blocks` is a pretrained language model

    def __init__(self, feature_size: int, width: int) -> None:
        super().__init__()
        self._feature_size = feature_size
        self.condition = nn.Sequential(nn.Linear(feature_size, width), nn.SiLU(), nn.Linear(width, width))
        self.register_buffer("frequencies", torch.pi / 2 * 2.0 ** torch.arange(_FREQUENCIES), persistent=False)

    def widen(self, feature_size: int) -> None:
        """Read more features, which at first change nothing."""
        first: Any = self.condition[0]
        first.weight = nn.Parameter(nn.functional.pad(first.weight, (0, feature_size - self._feature_size)))
        first.in_features = self._feature_size = feature_size

    def prepare(self, encoded: Tensors) -> Tensors:
        """What is worked out once a chunk, however many steps the sampler takes."""
        return {_CONDITION: self.condition(encoded["features"][:, : self._feature_size])}

    @abstractmethod
    def forward(self, prepared: Tensors, slots: Tensor, time: Tensor) -> Tensor: ...

    def _waves(self, time: Tensor) -> list[Tensor]:
        phase = time * self.frequencies
        return [phase.sin(), phase.cos()]


class MlpBody(Body):
    def __init__(self, feature_size: int, width: int, depth: int, slots: int, inputs: int, outputs: int) -> None:
        super().__init__(feature_size, width)
        self.embed = nn.Linear(slots * inputs + 2 * _FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width)) for _ in range(depth)
        )
        self.out = nn.Sequential(nn.SiLU(), nn.Linear(width, slots * outputs))

    def forward(self, prepared: Tensors, slots: Tensor, time: Tensor) -> Tensor:
        hidden = prepared[_CONDITION] + self.embed(torch.cat([slots.flatten(1), *self._waves(time)], dim=1))
        for block in self.blocks.children():
            hidden = hidden + block(hidden)
        return self.out(hidden).float().view(*slots.shape[:2], -1)  # type: ignore[no-any-return]


class TransformerBody(Body):
    """The slots follow a prefix: what a language model is to read, if this is one, and then a token of the features."""

    def __init__(self, feature_size: int, width: int, blocks: nn.Module, slots: int, inputs: int, outputs: int) -> None:
        super().__init__(feature_size, width)
        self.blocks, self.large = blocks, isinstance(blocks, LanguageModel)
        self.embed = nn.Linear(inputs + 2 * _FREQUENCIES, width)
        self.places = nn.Parameter(torch.randn(slots, width) / 2)
        self.out = nn.Linear(width, outputs)

    def prepare(self, encoded: Tensors) -> Tensors:
        condition = super().prepare(encoded)[_CONDITION].float()[:, None]
        present = condition.new_ones(len(condition), 1 + len(self.places), dtype=torch.bool)
        if not self.large:
            return {_PREFIX: condition, _PRESENT: present}
        return {
            _PREFIX: torch.cat([encoded[PREFIX], condition], 1),
            _PRESENT: torch.cat([encoded[PRESENT], present], 1),
        }

    def forward(self, prepared: Tensors, slots: Tensor, time: Tensor, causal: bool = False) -> Tensor:
        """Slots attend to the prefix and to each other; if `causal`, only to the earlier ones."""
        prefix, present = prepared[_PREFIX], prepared[_PRESENT]
        mask = causal_mask(present)
        if not causal:
            is_slot = torch.arange(present.shape[1], device=present.device) >= prefix.shape[1]
            mask = mask | (is_slot & is_slot[:, None])
        tokens = torch.cat([prefix, self._tokens(prefix, slots, time, self.places)], dim=1)
        return self.out(self.blocks(tokens, mask, positions(present))[:, prefix.shape[1] :]).float()  # type: ignore[no-any-return]

    def remember_prefix(self, prepared: Tensors) -> Tensors:
        """The memory with which `next_slot` begins."""
        prefix, memory = prepared[_PREFIX], Memory({}, prepared[_PRESENT].shape[1], None)
        present = prepared[_PRESENT][:, : prefix.shape[1]]
        self.blocks(prefix, causal_mask(present), positions(present), memory)
        return memory.written

    def next_slot(self, tensors: Tensors, slot: Tensor, number: Tensor) -> tuple[Tensor, Tensors]:
        """What a causal `forward` at time 0 gives for slot `number` (1,) alone, and the memory that then holds it."""
        prefix, present = tensors[_PREFIX], tensors[_PRESENT]
        place = prefix.shape[1] + number
        memory = Memory(tensors, present.shape[1], place)
        token = self._tokens(prefix, slot, torch.zeros_like(slot[:, 0, :1]), self.places.index_select(0, number))
        mask = (present & (torch.arange(present.shape[1], device=present.device) <= place))[:, None, None]
        hidden = self.blocks(token, mask, positions(present).index_select(1, place), memory)
        return self.out(hidden).float(), memory.written

    def _tokens(self, prefix: Tensor, slots: Tensor, time: Tensor, places: Tensor) -> Tensor:
        waves = torch.cat(self._waves(time), dim=1)[:, None].expand(-1, slots.shape[1], -1)
        tokens: Tensor = self.embed(torch.cat([slots, waves], dim=2)) + places
        # A small transformer learns much sooner if it need not attend to find the features.
        return tokens if self.large else tokens + prefix


def make_body(config: ClonedConfig, feature_size: int, language: LanguageModel | None, *slots: int) -> Body:
    if language:
        return TransformerBody(feature_size, language.width, language, *slots)
    if config.body == "transformer":
        return TransformerBody(feature_size, config.width, SmallTransformer(config.width, config.depth), *slots)
    return MlpBody(feature_size, config.width, config.depth, *slots)
