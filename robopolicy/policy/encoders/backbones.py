"""Pretrained transformers, which turn a frame from every camera into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robopolicy.errors import UserError
from robopolicy.policy.encoders.published import Pixels, Publisher
from robopolicy.policy.transformer import LanguageModel, causal_mask, positions
from robopolicy.words import ABSENT


class Backbone(nn.Module, ABC):
    @abstractmethod
    def see(self, images: Tensor) -> Tensor:
        """uint8 images (B, side, side, 3) to tokens (B, N, D), row by row of a square grid."""

    def forward(self, image_tokens: Tensor, words: Tensor | None) -> Tensor:
        """All cameras' tokens (B, C * N, D), and with a language model the words' (B, L) in front of them."""
        return image_tokens


class FusedVision(Backbone):
    """Vision transformers whose patch features are joined channel-wise, as DINOv2's and SigLIP's are in OpenVLA.

    Each loses its last layer, and sees the image at the size that gives all the same grid.
    """

    def __init__(self, names: Sequence[str], side: int, publisher: Publisher) -> None:
        super().__init__()
        configs = [getattr(whole, "vision_config", whole) for whole in map(publisher.config, names)]
        for name, config in zip(names, configs, strict=True):
            if publisher.reads_text(name) or not isinstance(getattr(config, "patch_size", None), int):
                raise UserError(f"'{name}' is not a plain vision transformer. For a CNN, use its name in timm.")
            config.num_hidden_layers, config.vision_use_head = config.num_hidden_layers - 1, False
        grid = max(1, side // max(config.patch_size for config in configs))
        self._patches = grid**2
        pairs = list(zip(names, configs, strict=True))
        self.models = nn.ModuleList(publisher.model(name, config) for name, config in pairs)
        self.pixels = nn.ModuleList(Pixels(publisher.known[name], grid * config.patch_size) for name, config in pairs)

    def see(self, images: Tensor) -> Tensor:
        tokens = [
            model(pixel_values=pixels(images), interpolate_pos_encoding=True).last_hidden_state[:, -self._patches :]
            for model, pixels in zip(self.models, self.pixels, strict=True)
        ]
        return torch.cat(tokens, dim=2)


class VisionLanguage(Backbone):
    """The instruction comes first, so its tokens mean the same all through an episode, and the images' depend on it."""

    def __init__(self, name: str, side: int, layers: int, publisher: Publisher) -> None:
        super().__init__()
        config = publisher.config(name)
        self.vision: Any = publisher.model(name, config)
        text = self.vision.get_decoder()
        delattr(self.vision, next(child for child, module in self.vision.named_children() if module is text))
        self.embed, self._start = text.get_input_embeddings(), config.get_text_config().bos_token_id or 0
        text.set_input_embeddings(None)
        text.layers = text.layers[: layers or None]
        self.language: LanguageModel | None = LanguageModel(text)
        # SmolVLM and Idefics take images of any size. Others see them at the one size that they were trained on.
        self._any_size = hasattr(self.vision, "connector")
        if self._any_size and side % (step := config.vision_config.patch_size * config.scale_factor):
            raise UserError(f"'{name}' needs an --image-size that is a multiple of {step}, not {side}.")
        self.pixels = Pixels(publisher.known[name], side if self._any_size else config.vision_config.image_size)

    def see(self, images: Tensor) -> Tensor:
        pixels = self.pixels(images)
        if self._any_size:  # Its own `get_image_features` drops blank images, which a graph cannot do.
            return self.vision.connector(self.vision.vision_model(pixels).last_hidden_state)  # type: ignore[no-any-return]
        return torch.stack(list(self.vision.get_image_features(pixel_values=pixels).pooler_output))

    def forward(self, image_tokens: Tensor, words: Tensor | None) -> Tensor:
        """Without its language model, these are the tokens that would have entered it."""
        assert words is not None
        tokens = torch.cat([self.embed(words.clamp(min=0)), image_tokens.float()], dim=1)
        if self.language is None:
            return tokens
        tokens, present = self.started(tokens, words)
        return self.language(tokens, causal_mask(present), positions(present))[:, 1:]  # type: ignore[no-any-return]

    def started(self, tokens: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """`tokens` after the one that a language model expects first, and which of them are present."""
        start = torch.full_like(words[:, :1], self._start)
        images = torch.ones_like(tokens[:, words.shape[1] :, 0], dtype=torch.bool)
        return torch.cat([self.embed(start), tokens], dim=1), torch.cat([start >= 0, words != ABSENT, images], dim=1)
