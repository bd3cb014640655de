"""Image encoders that report where things are: a convolutional trunk, then a spatial softmax."""

from typing import Any

import torch
from torch import Tensor, nn

from robopolicy.errors import UserError
from robopolicy.policy.layers import Film
from robopolicy.spec import ImageSize

_EDGE = 3.0  # where an image's edges lie, which gives positions about the spread of the normalised state


class KeypointEncoder(nn.Module):
    """uint8 images (B, height, width, 3) to the x and y of learned keypoints: (B, 2 * keypoints).

    Channels stay last throughout: on a CPU, moving them costs more than the convolutions do.
    """

    grid: Tensor

    def __init__(self, backbone: str, size: ImageSize, keypoints: int, pretrained: bool, film_size: int) -> None:
        """`backbone` is "cnn" or a timm model's name. With a `film_size`, an instruction says what to look for."""
        super().__init__()
        self.trunk = _SmallCNN() if backbone == "cnn" else _TimmTrunk(backbone, size, pretrained)
        with torch.no_grad():
            _, rows, columns, channels = self.trunk.eval()(torch.zeros(1, *size, 3, dtype=torch.uint8)).shape
        self.heatmaps = nn.Linear(channels, keypoints, bias=False)
        self.film = Film(film_size, channels) if film_size else None
        y, x = torch.meshgrid(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns), indexing="ij")
        self.register_buffer("grid", _EDGE * torch.stack([x.flatten(), y.flatten()]), persistent=False)

    def forward(self, images: Tensor, meaning: Tensor | None) -> Tensor:
        return self.points(self.trunk(images), meaning)

    def points(self, maps: Tensor, meaning: Tensor | None) -> Tensor:
        """From what the trunk gave: (B, rows, columns, channels)."""
        maps = maps.flatten(1, 2)
        heat = self.heatmaps(self.film(maps, meaning).relu() if self.film else maps).float()
        with torch.autocast(maps.device.type, enabled=False):  # bf16 would blur positions to a third of a pixel
            return (self.grid @ heat.softmax(dim=1)).flatten(1)  # type: ignore[no-any-return]


class _SmallCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 32, 4, stride=4), nn.ReLU(inplace=True), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(inplace=True)
        ).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        device = images.device.type
        # bf16 holds every byte value exactly.
        pixels = images.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32)
        return self.layers(pixels.sub_(128).div_(32).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # type: ignore[no-any-return]


class _TimmTrunk(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: ImageSize, pretrained: bool) -> None:
        import timm

        super().__init__()
        if not timm.is_model(name):
            raise UserError(
                f"Unknown encoder '{name}'. Use 'cnn', a timm model's name, or a Hub id or path with a '/'."
            )
        try:
            published = timm.get_pretrained_cfg(name, allow_unregistered=False)
            assert published is not None
            options: dict[str, Any] = {"img_size": size} if published.fixed_input_size else {}
            # The stage before the last has twice its resolution, which matters more here than depth does.
            self.model = timm.create_model(name, pretrained, features_only=True, out_indices=(-2,), **options)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot load the encoder '{name}': {' '.join(str(error).split())}") from error
        self.register_buffer("mean", 255 * torch.tensor(published.mean))
        self.register_buffer("std", 255 * torch.tensor(published.std))

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.model(((images.float() - self.mean) / self.std).permute(0, 3, 1, 2))[-1]
        return features if getattr(self.model, "output_fmt", None) == "NHWC" else features.permute(0, 2, 3, 1)
