"""The policy that behaviour cloning trains: an encoder for each camera, and a flow-matching head."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from robopolicy.contracts import Timing
from robopolicy.errors import UserError
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.encoders.keypoints import KeypointEncoder
from robopolicy.policy.heads.flow import FlowHead
from robopolicy.policy.normalizer import Normalizer
from robopolicy.recipes import Amount, Count, doc
from robopolicy.spec import Spec


class ClonedConfig(msgspec.Struct, frozen=True, kw_only=True):
    encoder: Annotated[str, doc("'cnn', a timm model's name, or 'state' to use no camera.")] = "cnn"
    keypoints: Annotated[Count, doc("Points that the encoder finds in each image.")] = 16
    angles: Annotated[tuple[int, ...], doc("Positions in the state, from 0, of radians that wrap around.")] = ()
    history: Annotated[Count, doc("Frames that the policy sees.")] = 1
    horizon: Annotated[Count, doc("Actions that it predicts at once.")] = 16
    execute: Annotated[Count, doc("Actions executed before it is asked again.")] = 8
    width: Annotated[Count, doc("Units in each layer of the head.")] = 128
    depth: Annotated[Count, doc("Residual blocks in the head.")] = 3
    flow_steps: Annotated[Count, doc("Euler steps from noise to a chunk.")] = 4
    temperature: Annotated[Amount, doc("Scale of the starting noise: 0 takes the most typical chunk.")] = 0.0

    def __post_init__(self) -> None:
        if self.execute > self.horizon:
            raise UserError(f"execute ({self.execute}) cannot be more than horizon ({self.horizon}).")


class ClonedPolicy(SteerablePolicy):
    kind = "cloned"

    def __init__(self, spec: Spec, config: ClonedConfig, pretrained: bool = False) -> None:
        """`pretrained` fetches a timm encoder's published weights; a saved policy brings its own."""
        super().__init__()
        if not set(config.angles) <= set(range(len(spec.state))):
            raise UserError(f"angles is {list(config.angles)}, but the state has positions 0 to {len(spec.state) - 1}.")
        self.spec, self.config, self.temperature = spec, config, config.temperature
        self.timing = Timing(config.history, config.horizon, config.execute)
        self.noise_shape = (config.horizon, len(spec.action))
        self.normalizer = Normalizer(spec, self.timing, config.angles)
        self.encoders = nn.ModuleList(
            KeypointEncoder(config.encoder, size, config.keypoints, pretrained) for size in spec.cameras.values()
        )
        self.feature_size = self.normalizer.state_size + config.history * len(spec.cameras) * 2 * config.keypoints
        self.head = FlowHead(self.feature_size, self.noise_shape, config.width, config.depth, config.flow_steps)

    def encode(self, state: Tensor, images: dict[str, Tensor]) -> Tensor:
        features = [self.normalizer.state_features(state)]
        for camera, encoder in zip(self.spec.cameras, self.encoders, strict=True):
            features.append(encoder(images[camera].flatten(0, 1)).reshape(state.shape[0], -1))
        return torch.cat(features, dim=1)

    def decode(self, features: Tensor, noise: Tensor) -> Tensor:
        return self.head(features, noise)  # type: ignore[no-any-return]

    def jittered(self, features: Tensor, amount: float) -> Tensor:
        """Features with noise, more of it on the state, so that the head cannot tell episodes apart by their joints."""
        noise = amount * torch.randn_like(features)
        noise[:, self.normalizer.state_size :] *= _KEYPOINT_NOISE_SHARE
        return features + noise


_KEYPOINT_NOISE_SHARE = 0.25
