"""Small trained networks that boil many tokens down to a few features."""

import torch
from torch import Tensor, nn

from robopolicy.policy.layers import Film

MEANING_SIZE = 32
SCENE_SIZE = 64
_QUERIES, _VALUE_SIZE = 8, 32


class WordReader(nn.Module):
    """Each feature is its strongest answer to any one token, so words that say nothing leave it as it is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.answers = nn.Linear(width, MEANING_SIZE)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        """(B, L, D) and (B, L) to (B, MEANING_SIZE)."""
        return (self.answers(tokens).float().relu() * present[..., None]).amax(1)  # type: ignore[no-any-return]


class SceneReader(nn.Module):
    """Learned queries attend to the image tokens, each of which is told its place."""

    def __init__(self, count: int, width: int, film_size: int) -> None:
        super().__init__()
        self.values = nn.Linear(width, _VALUE_SIZE)
        self.places = nn.Parameter(torch.randn(count, _VALUE_SIZE) / 2)
        self.film = Film(film_size, _VALUE_SIZE) if film_size else None
        self.scores = nn.Linear(_VALUE_SIZE, _QUERIES, bias=False)
        self.out = nn.Linear(_QUERIES * _VALUE_SIZE, SCENE_SIZE)

    def forward(self, tokens: Tensor, meaning: Tensor | None) -> Tensor:
        """(B, count, D) to (B, SCENE_SIZE)."""
        values = self.values(tokens) + self.places
        values = nn.functional.gelu(self.film(values, meaning) if self.film else values)
        return self.out((self.scores(values).softmax(1).mT @ values).flatten(1)).float()  # type: ignore[no-any-return]
