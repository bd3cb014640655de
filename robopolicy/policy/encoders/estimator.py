"""Guesses what only a simulator knows, from what a real arm can see."""

import torch
from torch import Tensor, nn

from robopolicy.policy.encoders.keypoints import KeypointEncoder
from robopolicy.policy.layers import mlp
from robopolicy.spec import Spec

_KEYPOINTS = 16
_WIDTH = 256


class Estimator(nn.Module):
    def __init__(self, spec: Spec, state_size: int, outputs: int) -> None:
        super().__init__()
        self._cameras = list(spec.cameras)
        self.encoders = nn.ModuleList(KeypointEncoder("cnn", size, _KEYPOINTS, False) for size in spec.cameras.values())
        self.head = mlp(state_size + 2 * _KEYPOINTS * len(self._cameras), _WIDTH, 2, outputs)

    def forward(self, state_features: Tensor, images: dict[str, Tensor]) -> Tensor:
        """The standardised simulator state (B, P), from each camera's newest frame."""
        points = [encoder(images[camera][:, -1]) for camera, encoder in zip(self._cameras, self.encoders, strict=True)]
        return self.head(torch.cat([state_features, *points], dim=1)).float()  # type: ignore[no-any-return]
