"""LeRobot's ACT and diffusion checkpoints, written by LeRobot itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import robopolicy
from robopolicy.contracts import Observation
from robopolicy.errors import UserError

SMALL = {
    "act": {
        "dim_model": 32,
        "dim_feedforward": 64,
        "n_heads": 2,
        "n_encoder_layers": 1,
        "chunk_size": 10,
        "n_action_steps": 6,
    },
    "diffusion": {
        "down_dims": (16, 32),
        "horizon": 8,
        "n_action_steps": 4,
        "num_train_timesteps": 20,
        "resize_shape": (48, 48),
        "crop_ratio": 0.9,
    },
}
TASK = "so101-pick-place"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, demonstrations):
    """By type: its folder, and LeRobot's own policy and processors. The wrist never rolled in its data."""
    from lerobot.datasets.lerobot_dataset import LeRobotDatasetMetadata
    from lerobot.policies import make_policy, make_policy_config, make_pre_post_processors

    meta, made = LeRobotDatasetMetadata("local/demonstrations", root=demonstrations), {}
    for name, values in meta.stats["observation.state"].items():
        if name != "count":
            values[4] = 0 if name == "std" else 12.5
    for kind, settings in SMALL.items():
        torch.manual_seed(0)
        config = make_policy_config(kind, device="cpu", pretrained_backbone_weights=None, **settings)
        parts = make_policy(config, ds_meta=meta).eval(), *make_pre_post_processors(config, dataset_stats=meta.stats)
        folder = tmp_path_factory.mktemp(kind) / "checkpoints/last/pretrained_model"
        config.pretrained_backbone_weights = "ResNet18_Weights.IMAGENET1K_V1"  # as by default; it must not be fetched
        for part in parts:
            part.save_pretrained(folder)
        made[kind] = folder, *parts
    return made


def observation(history, roll=12.5):
    random = np.random.default_rng(0)
    state = np.float32(random.normal([0, -30, 30, 80, 0, 20], 5, (2, history, 6)))
    state[..., 4] = roll
    images = {name: random.integers(256, size=(2, history, 32, 32, 3), dtype=np.uint8) for name in ("wrist", "front")}
    return Observation(state, images, episode=np.arange(2), step=np.arange(2))


def test_act_gives_lerobots_own_actions_and_a_constant_joint_does_not_explode(checkpoints):
    folder, policy, pre, post = checkpoints["act"]
    seen, ours = observation(1), robopolicy.load(folder.parents[2])
    batch = {
        f"observation.images.{name}": torch.tensor(rgb[:, 0]).permute(0, 3, 1, 2) / 255
        for name, rgb in seen.images.items()
    }
    expected = post(policy.predict_action_chunk(pre(batch | {"observation.state": torch.tensor(seen.state[:, 0])})))
    np.testing.assert_allclose(ours.sample(seen)[:, 0], expected, atol=1e-3)
    np.testing.assert_array_equal(ours.sample(observation(1, roll=12.588)), ours.sample(seen))


def test_diffusion_keeps_no_state_and_does_not_depend_on_its_batch(checkpoints):
    ours, seen = robopolicy.load(checkpoints["diffusion"][0]), observation(2)
    both = ours.sample(seen)
    assert both.shape == (2, 1, 7, 6) and np.abs(both[0] - both[1]).max() > 1
    np.testing.assert_allclose(ours.sample(seen[1:]), both[1:], atol=0.05)


def test_a_diffusion_bundle_is_lerobots_ddim_in_fewer_steps(checkpoints, tmp_path):
    folder, out = checkpoints["diffusion"][0], tmp_path / "bundle"
    exported = robopolicy.export_bundle(folder, out=out, precision="fp32", sampler_steps=4, units="range", fps=15)
    source, bundle = robopolicy.load(folder), robopolicy.load(out)
    source.use_ddim(4)
    np.testing.assert_allclose(bundle.sample(observation(2)), source.sample(observation(2)), atol=0.02)
    assert exported.sampler_error > 0 and (bundle.spec.units, bundle.spec.fps) == ("range", 15)


def test_act_is_quantized_on_the_data_that_it_was_trained_on_and_takes_its_names(
    checkpoints, demonstrations, tmp_path, cli
):
    folder = shutil.copytree(checkpoints["act"][0], tmp_path / "act")
    assert cli("export", folder, "--out", tmp_path / "bundle", "--precision", "int8").refused("--data")
    (folder / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "a/b", "root": str(demonstrations)}}))
    words = ["--precision", "int8", "--max-error", 2, "--task", TASK, "--episodes", 1, "--json"]
    exported = cli("export", folder, "--out", tmp_path / "bundle", *words).json
    assert exported["int8_share"] > 0.9 and exported["bytes"] < (folder / "model.safetensors").stat().st_size / 3
    assert 0 < exported["mean_error"]["elbow_flex.pos"] < 2 and exported["units"] == "degrees"
    assert exported["closed_loop"]["bundle"]["episodes"] == 1


def test_a_missing_weight_or_statistic_is_named(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["act"][0], tmp_path / "act")
    (statistics,) = folder.glob("policy_postprocessor*.safetensors")
    save_file({name.replace("action", "actions"): values for name, values in load_file(statistics).items()}, statistics)
    with pytest.raises(UserError, match="no statistics for 'action'"):
        robopolicy.load(folder)
    weights = load_file(folder / "model.safetensors")
    del weights["model.action_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"action_head\.weight"):
        robopolicy.load(folder)


def test_real_checkpoint_folders_that_cannot_run_say_why(shared_data, cli):
    for name, words in {
        "act_bimanual": "no weights",
        "smolvla_base": "type 'smolvla'",
        "sac_2025_08": "type 'sac'",
    }.items():
        folder = next((shared_data / "checkpoint_configs" / name).rglob("config.json")).parent
        assert cli("eval", folder, "--task", TASK).refused(words)


def test_lerobot_eval_runs_our_tasks(checkpoints, tmp_path):
    flags = {
        "policy.path": checkpoints["act"][0],
        "policy.pretrained_backbone_weights": "null",
        "env.discover_packages_path": "robopolicy_sims.lerobot_env",
        "env.type": "robopolicy",
        "env.task": "so101-reach",
        "env.image_size": 32,
        "eval.n_episodes": 1,
        "eval.batch_size": 1,
        "output_dir": tmp_path,
    }
    command = [Path(sys.executable).with_name("lerobot-eval"), *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads((tmp_path / "eval_info.json").read_text())["overall"]["n_episodes"] == 1
