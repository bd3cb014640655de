"""Encoders and instructions. Miniature models stand in for published ones."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import robopolicy
from robopolicy.errors import UserError
from robopolicy.policy.encoders.backbones import VisionLanguage
from robopolicy.policy.encoders.ego3d import back_project
from robopolicy.policy.saving import load_samples
from robopolicy.recipes import built_in_recipes, read_recipe
from robopolicy.training import supervised
from robopolicy.training.glances import Glances
from robopolicy.words import Words

SMALL = {"image_size": 32, "width": 32, "depth": 1, "horizon": 2, "execute": 2, "batch_size": 16, "precision": "fp32"}


def train(data, out, recipe="flow", **settings):
    robopolicy.train(recipe, data=[data], out=out, **SMALL | {"steps": 100, "learning_rate": 1e-2} | settings)
    return robopolicy.load(out)


def cases(run):
    """One observation of each of the four kinds of episode, and its right action."""
    seen = load_samples(run, robopolicy.load(run).spec)
    actions = np.c_[np.where(seen.instruction == "Go left.", -50, 50), seen.images["front"].max((1, 2, 3, 4)) / 4]
    actions, rows = np.unique(actions, axis=0, return_index=True)
    return replace(seen[rows], episode=rows, step=rows), actions


@pytest.fixture(scope="module")
def worded(told, tmp_path_factory):
    run = tmp_path_factory.mktemp("worded") / "run"
    train(told, run)
    return run


@pytest.mark.parametrize(
    ("encoder", "settings", "exported"),
    [
        ("{smolvlm}", {"history": 2, "language_layers": 1}, "int8"),
        ("{smolvlm}", {"head": "tokens", "body": "language-model", "tuning": "lora", "bins": 16}, "fp32"),
        ("{llava}", {"head": "parallel", "body": "language-model", "tuning": "full", "learning_rate": 3e-3}, None),
        ("{dinov2}+{siglip}", {"depth_model": "{depth}"}, "fp32"),
    ],
)
def test_a_backbone_follows_the_instruction_and_the_image_and_needs_no_download_later(
    told, models, tmp_path, encoder, settings, exported
):
    copies = {name: shutil.copytree(folder, tmp_path / "models" / name) for name, folder in models.items()}
    settings = {name: value.format(**copies) if isinstance(value, str) else value for name, value in settings.items()}
    train(told, tmp_path / "run", encoder=encoder.format(**copies), token_noise=0.1, **settings)
    shutil.rmtree(tmp_path / "models")
    policy, (seen, expected) = robopolicy.load(tmp_path / "run"), cases(tmp_path / "run")
    np.testing.assert_allclose(policy.sample(seen)[:, 0, 0], expected, atol=12)
    np.testing.assert_allclose(policy.sample(seen[:1]), policy.sample(seen)[:1], atol=1e-2)  # whatever the padding
    if exported:
        report = robopolicy.export_bundle(tmp_path / "run", out=tmp_path / "bundle", precision=exported)
        assert report.graphs[0].name == "backbone" and report.graphs[0].precision == exported
        np.testing.assert_allclose(robopolicy.load(tmp_path / "bundle").sample(seen), policy.sample(seen), atol=3)


def test_a_frozen_backbone_sees_each_frame_once_for_all_runs_and_once_a_chunk(told, models, tmp_path, monkeypatch):
    see, counts = VisionLanguage.see, []
    monkeypatch.setattr(VisionLanguage, "see", lambda self, images: counts.append(len(images)) or see(self, images))
    monkeypatch.setenv("ROBOPOLICY_CACHE", str(tmp_path / "cache"))
    settings = {"encoder": models["smolvlm"], "steps": 20, "head": "diffusion", "side_cnn": True}
    train(told, tmp_path / "first", **settings)
    assert [count for count in counts if count > 1] == [16]  # Single blank frames only find out shapes.
    policy = train(told, tmp_path / "second", seed=1, **settings)
    assert [count for count in counts if count > 1] == [16]
    published = load_file(f"{models['smolvlm']}/model.safetensors")["vision_model.post_layernorm.bias"]
    assert policy.encoder.backbone.vision.vision_model.post_layernorm.bias.equal(published)
    seen = cases(tmp_path / "second")[0]
    counts.clear()
    policy.sample(seen, 5)
    assert counts == [4]


@pytest.mark.parametrize(
    ("encoder", "bits", "tolerance"),
    [("smolvlm", 32, 1e-5), ("smolvlm", 4, 2e-2), ("smolvlm", 8, 5e-2), ("test_resnet", 32, 1e-5)],
)
def test_lora_changes_the_backbone_and_merges_into_what_it_was(
    told, models, tmp_path, monkeypatch, encoder, bits, tolerance
):
    merge, looks = supervised.merge_lora, []

    def watched(policy):
        tensors = {"state": torch.zeros(2, 1, 1), "words": torch.tensor([[3, 6], [3, 7]])}
        tensors["images.0"] = torch.randint(256, (2, 1, 32, 32, 3), dtype=torch.uint8)
        adapters = [weight for name, weight in policy.eval().named_parameters() if "lora_B" in name]
        assert adapters and max(weight.abs().max() for weight in adapters) > 1e-2
        assert any(not weight.is_floating_point() for weight in policy.parameters()) == (bits != 32)
        looks.append(policy.encoder.look(tensors))
        merge(policy)
        looks.append(policy.encoder.look(tensors))

    monkeypatch.setattr(supervised, "merge_lora", watched)
    settings = {"tuning": "lora", "weight_bits": bits, "steps": 6, "pretrained": encoder in models}
    policy = train(told, tmp_path / "run", encoder=models.get(encoder, encoder), **settings)
    assert (looks[0] - looks[1]).abs().max() <= tolerance * looks[0].abs().max()
    assert not [name for name in policy.state_dict() if "lora" in name]


@pytest.mark.parametrize("recipe", sorted(set(built_in_recipes()) - {"flow", "flow-state", "flow-resnet", "pusht"}))
def test_each_named_recipe_trains_and_acts(told, models, tmp_path, recipe):
    fields = read_recipe(recipe)
    small = {"cnn": "cnn", "resnet18.a1_in1k": "test_resnet"}.get(fields["encoder"], models["smolvlm"])
    settings = {"encoder": small, "pretrained": False, "steps": 2, "stride": 1}
    policy = train(
        told,
        tmp_path / "run",
        recipe,
        **settings,
        **{"depth_model": models["depth"]} if "depth_model" in fields else {},
    )
    chunks = policy.sample(cases(tmp_path / "run")[0], 2)
    assert chunks.shape == (4, 2, 2, 2) and np.isfinite(chunks).all()


def test_the_middle_of_an_image_lies_straight_ahead_and_its_edge_at_half_the_field_of_view():
    points = back_project(torch.full((1, 101, 101), 2.0), 90)[0]
    torch.testing.assert_close(points[50, 50], torch.tensor([0, 0, 2.0]))
    torch.testing.assert_close(points[0, 100], torch.tensor([2, -2, 2.0]), atol=0.02, rtol=0)


def test_flow_reads_instructions_where_the_data_has_several_however_they_are_typed(worded):
    policy, (seen, _) = robopolicy.load(worded), cases(worded)
    for instruction, side in {"Go left.": -50, "  go LEFT, robot!\r\n": -50, "Go to the right side.": 50}.items():
        np.testing.assert_allclose(policy.sample(replace(seen, instruction=instruction))[..., 0], side, atol=8)
        told_once = robopolicy.load(worded, instruction=instruction).sample(replace(seen, instruction=None))
        np.testing.assert_allclose(told_once[..., 0], side, atol=8)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (None, 'needs an instruction, such as "Go left."'),
        (" ", "1 to 2000"),
        ("Hop!", "none of the words"),
        ("go " * 33, "33 tokens"),
    ],
)
def test_an_instruction_that_cannot_be_followed_is_refused(worded, instruction, message):
    with pytest.raises(UserError, match=message):
        robopolicy.load(worded).sample(replace(cases(worded)[0], instruction=instruction))


def test_fine_tuning_adds_words_without_renumbering_the_old():
    first = Words.learn(["go left"], 4)
    second = Words.learn(["stop", "Left"], 4, first)
    assert first(["left stop go"]).tolist() == [[2, 1, -1, -1]] and second(["left stop go"]).tolist() == [[2, 3, 1, -1]]


def test_a_wrong_model_or_pairing_is_named(told, models, tmp_path, cli):
    def attempt(*flags):
        return cli("train", "flow", "--data", told, "--out", tmp_path / "run", "--steps", 1, *flags)

    damaged = shutil.copytree(models["smolvlm"], tmp_path / "damaged") / "model.safetensors"
    save_file({name: values for name, values in load_file(damaged).items() if "connector" not in name}, damaged)
    assert attempt("--encoder", damaged.parent).refused("lacks the tensor connector.")
    assert attempt("--encoder", tmp_path / "absent").refused("Cannot load the model")
    assert attempt("--encoder", models["smolvlm"], "--image-size", 40).refused("multiple of 16")
    assert attempt("--body", "language-model").refused("needs a vision-language model")
    assert attempt("--head", "tokens").refused("--body transformer")
    assert attempt("--head", "difusion").refused("Did you mean 'diffusion'")
    assert attempt("--tuning", "lora").refused("needs a pretrained encoder")
    assert attempt("--weight-bits", 4).refused("needs --tuning lora")
    assert not (tmp_path / "run").exists()


def test_training_episodes_keep_a_look_for_some_chunks_and_a_new_episode_gets_its_own(told, models, tmp_path):
    policy = train(told, tmp_path / "run", encoder=models["smolvlm"], side_cnn=True, steps=2)
    seen, glances = replace(cases(tmp_path / "run")[0], step=np.zeros(4, int)), Glances(policy, 3)
    torch.testing.assert_close(glances(seen)["features"], policy.perceive(seen)["features"])
    first, later = glances(seen)["looked"], seen[np.array([1, 0, 3, 2])]  # the same words, with the other image
    later = replace(later, episode=np.r_[seen.episode[:3], 999], step=np.array([4, 6, 2, 0]))
    kept, fresh = glances(later), policy.perceive(later)
    torch.testing.assert_close(kept["looked"][[0, 2]], first[[0, 2]])
    torch.testing.assert_close(kept["features"][[1, 3]], fresh["features"][[1, 3]])
    torch.testing.assert_close(kept["features"][:, -32:], fresh["features"][:, -32:])  # The CNN's are always new.
