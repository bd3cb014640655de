"""Published models in miniature, saved as the Hub holds them, and data in which the instruction matters."""

import json

import numpy as np
import pytest
import torch

from robopolicy.spec import Spec
from robopolicy_datasets.episode import Episode
from robopolicy_datasets.writer import write_dataset

LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = ["<pad>", "<s>", "<unk>", "go", "to", "the", "left", "right", "side", "wait", "."]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders by name."""
    import tokenizers
    import transformers as library

    text = {"model_type": "llama", "vocab_size": 16, "num_key_value_heads": 1, "pad_token_id": 0, **LAYERS}
    vision = {"image_size": 32, "patch_size": 8, **LAYERS}
    stages = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False, **LAYERS, "num_hidden_layers": 4}
    configs = {
        "smolvlm": library.SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=2, pad_token_id=0),
        "llava": library.LlavaConfig(text_config=text, vision_config={"model_type": "clip_vision_model", **vision}),
        "dinov2": library.Dinov2Config(**LAYERS, image_size=28, patch_size=7),
        "siglip": library.SiglipConfig(text_config={**LAYERS, "vocab_size": 16}, vision_config=vision),
        "depth": library.DepthAnythingConfig(
            backbone_config=library.Dinov2Config(**stages, image_size=32, patch_size=8),
            patch_size=8,
            reassemble_hidden_size=32,
            neck_hidden_sizes=[8] * 4,
            fusion_hidden_size=8,
            head_hidden_size=8,
            depth_estimation_type="metric",
        ),
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        tokenizers.normalizers.Lowercase(),
        tokenizers.pre_tokenizers.Whitespace(),
    )
    folders = {name: tmp_path_factory.mktemp(name) for name in configs}
    torch.manual_seed(0)
    for name, config in configs.items():
        maker = library.AutoModelForDepthEstimation if name == "depth" else library.AutoModel
        maker.from_config(config).save_pretrained(folders[name])
        (folders[name] / "preprocessor_config.json").write_text(
            json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        )
        tokenizer.save(str(folders[name] / "tokenizer.json"))
    return {name: str(folder) for name, folder in folders.items()}


@pytest.fixture(scope="session")
def told(tmp_path_factory):
    """The first action value goes where the instruction says, and the second follows the camera's brightness."""
    spec = Spec(state=("time",), action=("side", "light"), fps=10, units="degrees", cameras={"front": (32, 32)})
    episodes = [
        Episode(
            state=np.arange(4, dtype=np.float32)[:, None],
            action=np.tile(np.float32([side, light / 4]), (4, 1)),
            images={"front": np.pad(np.full((4, 16, 16, 3), light, np.uint8), ((0, 0), (0, 16), (16, 0), (0, 0)))},
            task=instruction,
        )
        for instruction, side in {"Go left.": -50, "Go to the right side.": 50}.items()
        for light in (40, 240)
    ]
    path = tmp_path_factory.mktemp("told") / "data"
    write_dataset(path, spec, episodes, lossless=True)
    return path
