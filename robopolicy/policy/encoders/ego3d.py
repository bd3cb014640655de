"""SpatialVLA's 3D position encoding (arXiv 2501.15830): where each image token's patch lies in the camera's frame."""

import math

import torch
from torch import Tensor, nn

from robopolicy.policy.encoders.published import Pixels, Publisher

_POINTS = 2  # along each side of a token's patch
_OCTAVES = 8
_MIDDLE = 2.0  # metres; points are centred on this depth, and divided by it
_DEPTH_SIDE_STEP = 32


def back_project(depth: Tensor, field_of_view: float) -> Tensor:
    """Depths (B, side, side) along the camera's axis to points (B, side, side, 3): x right, y down, z ahead."""
    side = depth.shape[1]
    slopes = ((torch.arange(side, device=depth.device) + 0.5) * 2 / side - 1) * math.tan(
        math.radians(field_of_view) / 2
    )
    return torch.stack([depth * slopes, depth * slopes[:, None], depth], dim=3)


class Ego3D(nn.Module):
    """Depth is estimated from the colour image by a frozen model, as in the paper, so an arm needs no depth camera."""

    octaves: Tensor

    def __init__(self, name: str, side: int, grid: int, width: int, field_of_view: float, publisher: Publisher) -> None:
        super().__init__()
        self._grid, self._field_of_view = grid, field_of_view
        self.estimator = publisher.model(name, publisher.config(name), "AutoModelForDepthEstimation")
        self.estimator.requires_grad_(False)
        self.pixels = Pixels(publisher.known[name], math.ceil(side / _DEPTH_SIDE_STEP) * _DEPTH_SIDE_STEP)
        first, last = nn.Linear(_POINTS**2 * 3 * (1 + 2 * _OCTAVES), width), nn.Linear(width, width)
        for layer in (first, last):  # so small that the pretrained model is hardly disturbed at first
            nn.init.xavier_uniform_(layer.weight, gain=0.01)
            nn.init.zeros_(layer.bias)
        self.encode = nn.Sequential(first, nn.LayerNorm(width), nn.ReLU(), last)
        self.register_buffer("octaves", 2.0 ** torch.arange(_OCTAVES), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 images (B, side, side, 3) to what is added to their tokens: (B, grid * grid, width)."""
        depth = self.estimator.eval()(pixel_values=self.pixels(images)).predicted_depth.float()
        depth = nn.functional.adaptive_avg_pool2d(depth[:, None], self._grid * _POINTS)[:, 0]
        points = back_project(depth, self._field_of_view) / _MIDDLE - depth.new_tensor([0, 0, 1])
        by_patch = (
            points.reshape(-1, self._grid, _POINTS, self._grid, _POINTS * 3).transpose(2, 3).flatten(3).flatten(1, 2)
        )
        phases = (by_patch[..., None] * self.octaves).flatten(2)
        return self.encode(torch.cat([by_patch, phases.sin(), phases.cos()], dim=2))  # type: ignore[no-any-return]
