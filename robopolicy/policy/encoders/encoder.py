"""A policy's whole encoder. It first looks, with whatever is pretrained, and then reads off features."""

import math

import torch
from torch import Tensor, nn

from robopolicy.errors import UserError
from robopolicy.policy.config import ClonedConfig
from robopolicy.policy.draws import Jitter
from robopolicy.policy.encoders.backbones import Backbone, FusedVision, VisionLanguage
from robopolicy.policy.encoders.ego3d import Ego3D
from robopolicy.policy.encoders.keypoints import KeypointEncoder
from robopolicy.policy.encoders.published import Publisher
from robopolicy.policy.encoders.readouts import MEANING_SIZE, SCENE_SIZE, USUAL_WIDTH, SceneReader, WordReader
from robopolicy.policy.stages import Tensors, camera_frames
from robopolicy.policy.transformer import PREFIX, PRESENT, LanguageModel
from robopolicy.spec import Spec
from robopolicy.words import ABSENT, VOCABULARY_SIZE


def is_vision_language(config: ClonedConfig, publisher: Publisher) -> bool:
    return config.has_backbone and "+" not in config.encoder and publisher.reads_text(config.encoder)


class Encoder(nn.Module):
    """Its features are the instruction's meaning, if it reads one, and then what it saw in each frame."""

    def __init__(self, spec: Spec, config: ClonedConfig, publisher: Publisher) -> None:
        super().__init__()
        self._names, self._history = list(spec.cameras), config.history
        self._timm = bool(spec.cameras) and not config.has_backbone and config.encoder != "cnn"
        self.meaning_size = 0 if spec.instructions is None else MEANING_SIZE
        film_size = self.meaning_size * config.film
        trunk = config.encoder if self._timm else "cnn"
        sizes = spec.cameras.values() if config.side_cnn or not config.has_backbone else ()
        self.cameras = nn.ModuleList(
            KeypointEncoder(trunk, size, config.keypoints, publisher.weights, film_size) for size in sizes
        )
        self.backbone: Backbone | None = None
        self.ego3d: Ego3D | None = None
        word_size = self._add_backbone(spec, config, publisher, film_size) if config.has_backbone else None
        self.vocabulary = nn.Embedding(VOCABULARY_SIZE, USUAL_WIDTH) if self.meaning_size and not word_size else None
        self.word_reader = WordReader(word_size or USUAL_WIDTH) if self.meaning_size else None
        frame_size = 2 * config.keypoints * len(self.cameras) + SCENE_SIZE * config.has_backbone
        self.size = self.meaning_size + config.history * frame_size

    def pretrained_parts(self) -> list[nn.Module]:
        """What `look` runs, apart from the depth model, which is never trained."""
        if self.backbone:
            return [self.backbone]
        return [camera.trunk for camera in self.cameras] if self._timm else []  # type: ignore[misc]

    def give_up_language_model(self) -> LanguageModel:
        """For a head to run as its body. The encoder then stops short of it."""
        if not isinstance(self.backbone, VisionLanguage) or self.backbone.language is None:
            raise UserError("The body 'language-model' needs a vision-language model as the encoder.")
        language, self.backbone.language = self.backbone.language, None
        return language

    def share(self, other: "Encoder") -> None:
        """Cameras share an encoder if they have the same name."""
        self.backbone, self.ego3d = other.backbone, other.ego3d
        self.vocabulary, self.word_reader = other.vocabulary, other.word_reader
        for number, name in enumerate(self._names[: len(self.cameras)]):
            if name in other._names:
                self.cameras[number] = other.cameras[other._names.index(name)]

    def look(self, tensors: Tensors) -> Tensor:
        """(B, T, ...): a pure function of each frame and its instruction, which can be kept while it is frozen."""
        frames = [values.flatten(0, 1) for values in camera_frames(tensors)]
        if self.backbone:
            images = torch.stack(frames, dim=1).flatten(0, 1)
            tokens = self.backbone.see(images)
            tokens = tokens + self.ego3d(images) if self.ego3d else tokens
            history = len(frames[0]) // len(tensors["state"])
            words = tensors["words"].repeat_interleave(history, dim=0) if "words" in tensors else None
            looked = self.backbone(tokens.reshape(len(frames[0]), -1, tokens.shape[2]), words)
        else:
            looked = torch.stack(
                [trunk(images) for trunk, images in zip(self.pretrained_parts(), frames, strict=True)], 1
            )
        return looked.unflatten(0, (len(tensors["state"]), -1))  # type: ignore[no-any-return]

    def fit(self, looked: Tensor, words: Tensor | None) -> None:
        """Take the scales of a backbone's tokens from a few frames. Those of its words only if `words` are given."""
        self.scene_reader.project.fit(self.scene_reader.own(looked[:, -1]))
        if words is not None and self.word_reader and not self.vocabulary:
            self.word_reader.project.fit(looked[:, -1, : words.shape[1]][words != ABSENT])

    def forward(self, tensors: Tensors, jitter: Jitter) -> tuple[list[Tensor], Tensors]:
        """Parts of the features, each (B, width), and the context of a head that runs the language model."""
        count, looked = len(tensors["state"]), tensors.get("looked", torch.empty(0))
        features, context, meaning = [], {}, None
        if self.word_reader:
            words = tensors["words"]
            said = self.vocabulary(words.clamp(min=0)) if self.vocabulary else looked[:, -1, : words.shape[1]]
            features.append(self.word_reader(said, words != ABSENT, jitter))
            meaning = features[0].repeat_interleave(self._history, dim=0)
        if self.backbone:
            features.append(self.scene_reader(looked, meaning, jitter))
        if isinstance(self.backbone, VisionLanguage) and self.backbone.language is None:
            context[PREFIX], context[PRESENT] = self.backbone.started(looked[:, -1].float(), tensors["words"])
        frames = camera_frames(tensors)
        for number, camera in enumerate(self.cameras):
            assert isinstance(camera, KeypointEncoder)
            maps = looked[:, :, number].flatten(0, 1) if self._timm else camera.trunk(frames[number].flatten(0, 1))
            features.append(camera.points(maps, meaning).reshape(count, -1))
        return features, context

    def _add_backbone(self, spec: Spec, config: ClonedConfig, publisher: Publisher, film_size: int) -> int | None:
        """Returns the width of its tokens for words, if it has any."""
        if not spec.cameras:
            raise UserError(f"The encoder '{config.encoder}' needs a camera, and the data has none.")
        side, reads = next(iter(spec.cameras.values()))[0], is_vision_language(config, publisher)
        if reads:
            self.backbone = VisionLanguage(config.encoder, side, config.language_layers, publisher)
        else:
            self.backbone = FusedVision([name.strip() for name in config.encoder.split("+")], side, publisher)
        try:
            with torch.no_grad():
                _, count, width = self.backbone.see(torch.zeros(1, side, side, 3, dtype=torch.uint8)).shape
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"'{config.encoder}' needs more than pixels to see, which is not supported: {error}"
            ) from error
        if config.depth_model:
            self.ego3d = Ego3D(config.depth_model, side, math.isqrt(count), width, config.field_of_view, publisher)
        self.scene_reader = SceneReader(count * len(spec.cameras), width, film_size)
        return width if reads else None
