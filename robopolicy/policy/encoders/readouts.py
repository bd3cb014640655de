"""Small trained networks that boil many tokens down to a few features."""

import torch
from torch import Tensor, nn

from robopolicy.policy.draws import Jitter
from robopolicy.policy.layers import Film, Standardizer

MEANING_SIZE = 32
SCENE_SIZE = 64
USUAL_WIDTH = 64
_QUERIES, _VALUE_SIZE = 8, 32
_LEAST_SPREAD = 0.05


class _Projection(nn.Module):
    """A backbone's tokens are wide and much alike. Unless they are centred and scaled down, Adam's first steps push
    every output the same way, and what follows learns to ignore them for good.
    """

    def __init__(self, shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self._gain = min(1.0, USUAL_WIDTH / shape[-1]) ** 0.5
        self.standardize, self.linear = Standardizer(*shape), nn.Linear(shape[-1], outputs)

    def fit(self, tokens: Tensor) -> None:
        self.standardize.fit(_normed(tokens), _LEAST_SPREAD)

    def forward(self, tokens: Tensor, jitter: Jitter) -> Tensor:
        return self.linear(self._gain * jitter(self.standardize(_normed(tokens)))).float()  # type: ignore[no-any-return]


class WordReader(nn.Module):
    """Adds up each token's answers. Noise teaches it to give none for words that say nothing, known or new."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = _Projection((width,), MEANING_SIZE)

    def forward(self, tokens: Tensor, present: Tensor, jitter: Jitter) -> Tensor:
        """(B, L, D) and (B, L) to (B, MEANING_SIZE)."""
        return (self.project(tokens, jitter).relu() * present[..., None]).sum(1) / 2  # type: ignore[no-any-return]


class SceneReader(nn.Module):
    """Learned queries attend to the image tokens, each of which is told its place."""

    def __init__(self, count: int, width: int, film_size: int) -> None:
        super().__init__()
        self.project = _Projection((count, width), _VALUE_SIZE)
        self.places = nn.Parameter(torch.randn(count, _VALUE_SIZE) / 2)
        self.film = Film(film_size, _VALUE_SIZE) if film_size else None
        self.scores = nn.Linear(_VALUE_SIZE, _QUERIES, bias=False)
        self.out = nn.Linear(_QUERIES * _VALUE_SIZE, SCENE_SIZE)

    def forward(self, tokens: Tensor, meaning: Tensor | None, jitter: Jitter) -> Tensor:
        """(B, T, N, D), whose last tokens are the images', and (B * T, MEANING_SIZE) to (B, T * SCENE_SIZE)."""
        values = self.project(self.own(tokens), jitter).flatten(0, 1) + self.places
        values = nn.functional.gelu(self.film(values, meaning) if self.film else values)
        return self.out((self.scores(values).softmax(1).mT @ values).flatten(1)).float().reshape(len(tokens), -1)  # type: ignore[no-any-return]

    def own(self, tokens: Tensor) -> Tensor:
        return tokens[..., -len(self.places) :, :]


def _normed(tokens: Tensor) -> Tensor:
    return nn.functional.layer_norm(tokens.float(), tokens.shape[-1:])
