"""Image encoders that report where things are: a convolutional trunk, then a spatial softmax."""

import torch
from torch import Tensor, nn

from robopolicy.errors import UserError
from robopolicy.spec import ImageSize


class KeypointEncoder(nn.Module):
    """uint8 images (B, height, width, 3) to the x and y, in -1..1, of learned keypoints: (B, 2 * keypoints)."""

    mean: Tensor
    std: Tensor
    grid: Tensor

    def __init__(self, backbone: str, size: ImageSize, keypoints: int, pretrained: bool) -> None:
        """`backbone` is "cnn" or a timm model's name."""
        super().__init__()
        self.trunk, mean, std = _small_cnn() if backbone == "cnn" else _timm_trunk(backbone, size, pretrained)
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))
        with torch.no_grad():
            _, channels, rows, columns = self.trunk.eval()(torch.zeros(1, 3, *size)).shape
        self.heatmaps = nn.Conv2d(channels, keypoints, 1)
        y, x = torch.meshgrid(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns), indexing="ij")
        self.register_buffer("grid", torch.stack([x.flatten(), y.flatten()], dim=1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).float().sub_(self.mean).div_(self.std)  # channels stay last in memory
        heat = self.heatmaps(self.trunk(pixels)).flatten(2)
        with torch.autocast(images.device.type, enabled=False):  # bf16 would blur positions to a third of a pixel
            return (heat.float().softmax(dim=2) @ self.grid).flatten(1)  # type: ignore[no-any-return]


type _Trunk = tuple[nn.Module, tuple[float, ...], tuple[float, ...]]  # with the pixel mean and spread that it expects


def _small_cnn() -> _Trunk:
    layers = nn.Sequential(nn.Conv2d(3, 32, 4, stride=4), nn.ReLU(True), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(True))
    return layers, (0.5, 0.5, 0.5), (0.125, 0.125, 0.125)


class _LastMap(nn.Module):
    def __init__(self, model: nn.Module, channels_last: bool) -> None:
        super().__init__()
        self.model, self._channels_last = model, channels_last

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(pixels)[-1]
        return features.permute(0, 3, 1, 2) if self._channels_last else features


def _timm_trunk(name: str, size: ImageSize, pretrained: bool) -> _Trunk:
    import timm

    if not timm.is_model(name):
        raise UserError(f"Unknown encoder '{name}'. Use 'cnn', or a timm model's name such as 'resnet18.a1_in1k'.")
    defaults = timm.get_pretrained_cfg(name)
    options = {"img_size": size} if defaults and defaults.fixed_input_size else {}
    try:
        # The second-to-last stage keeps twice the resolution, which matters more here than its successor's depth.
        model = timm.create_model(name, pretrained, features_only=True, out_indices=(-2,), **options)  # type: ignore[arg-type]
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot load the encoder '{name}': {error} To start it untrained: --pretrained false"
        ) from error
    config = timm.data.resolve_model_data_config(model)  # type: ignore[attr-defined, no-untyped-call]
    return _LastMap(model, getattr(model, "output_fmt", None) == "NHWC"), config["mean"], config["std"]
