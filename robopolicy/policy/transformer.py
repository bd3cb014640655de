"""Two kinds of transformer with one interface, a small one of our own and a pretrained language model.

Both take tokens (B, Q, D), a mask (B, 1, Q, K) of what each may attend to, positions (B, Q) and perhaps a `Memory`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from robopolicy.policy.base import CONTEXT
from robopolicy.policy.stages import Tensors

PREFIX, PRESENT = f"{CONTEXT}prefix", f"{CONTEXT}present"
"""Tokens (B, P, D) for a language model to read first, and (B, P) which of them are not padding."""

_HEAD_SIZE = 32


def causal_mask(present: Tensor) -> Tensor:
    """Each token attends to itself and the earlier ones that are `present` (B, K). The first always is."""
    order = torch.arange(present.shape[1], device=present.device)
    return (order <= order[:, None]) & present[:, None, None]


def positions(present: Tensor) -> Tensor:
    """Padding takes up none, so its length changes nothing."""
    return present.long().cumsum(1) - 1


class Memory:
    """Every layer's keys and values, in tensors of a fixed `length`, so that one graph can decode token after token."""

    def __init__(self, tensors: Tensors, length: int, place: Tensor | None) -> None:
        """New tokens go to `place` (1,), or with None begin an empty memory."""
        self.written: Tensors = {}
        self._tensors, self._length, self._place = tensors, length, place

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object) -> tuple[Tensor, Tensor]:
        """Store (B, heads, Q, size) of each, and return all that may be attended to. transformers calls this too."""
        names = f"memory.keys.{layer}", f"memory.values.{layer}"
        for name, new in zip(names, (keys, values), strict=True):
            if self._place is None:
                self.written[name] = nn.functional.pad(new, (0, 0, 0, self._length - new.shape[2]))
            else:
                here = torch.arange(self._length, device=new.device)[:, None] == self._place
                self.written[name] = torch.where(here, new, self._tensors[name])
        return (keys, values) if self._place is None else (self.written[names[0]], self.written[names[1]])


class LanguageModel(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.width = model, model.config.hidden_size

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, memory: Memory | None = None) -> Tensor:
        return self.model(  # type: ignore[no-any-return]
            inputs_embeds=tokens, attention_mask=mask, position_ids=positions, past_key_values=memory, use_cache=False
        ).last_hidden_state


class SmallTransformer(nn.Module):
    """It ignores `positions`: whoever makes its tokens adds their places."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers, self.norm = nn.ModuleList(_Layer(width, number) for number in range(depth)), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, memory: Memory | None = None) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, mask, memory)
        return self.norm(tokens)  # type: ignore[no-any-return]


class _Layer(nn.Module):
    def __init__(self, width: int, number: int) -> None:
        super().__init__()
        self._number, self._heads = number, max(1, width // _HEAD_SIZE)
        inner = self._heads * _HEAD_SIZE
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * inner))
        self.gather = nn.Linear(inner, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, mask: Tensor, memory: Memory | None) -> Tensor:
        queries, keys, values = self.project(tokens).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        if memory:
            keys, values = memory.update(keys, values, self._number)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
        tokens = tokens + self.gather(attended.transpose(1, 2).flatten(2))
        return tokens + self.mix(tokens)  # type: ignore[no-any-return]
