"""Guesses what only a simulator knows, from what a real arm can see."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robopolicy.policy.encoders.keypoints import KeypointEncoder
from robopolicy.policy.layers import mlp
from robopolicy.spec import Spec

_KEYPOINTS = 16
_WIDTH = 256


class Estimator(nn.Module):
    def __init__(self, spec: Spec, state_size: int, meaning: slice, outputs: int) -> None:
        super().__init__()
        self._state_size, self._meaning, meaning_size = state_size, meaning, meaning.stop - meaning.start
        self.encoders = nn.ModuleList(
            KeypointEncoder("cnn", size, _KEYPOINTS, False, meaning_size) for size in spec.cameras.values()
        )
        self.head = mlp(state_size + 2 * _KEYPOINTS * len(spec.cameras), _WIDTH, 2, outputs)

    def forward(self, features: Tensor, cameras: Sequence[Tensor]) -> Tensor:
        """The standardised simulator state (B, P), from each camera's newest frame.

        Of a policy's `features` it uses only the state, and the instruction's meaning to know what to look for.
        """
        meaning = features[:, self._meaning]
        points = [encoder(frames[:, -1], meaning) for frames, encoder in zip(cameras, self.encoders, strict=True)]
        return self.head(torch.cat([features[:, : self._state_size], *points], dim=1)).float()  # type: ignore[no-any-return]
