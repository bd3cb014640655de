"""Files laid out as each format's own recorder writes them; Minari's are written by Minari."""

import re

import cv2
import h5py
import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
LOSSLESS = ("--codec", "lossless")


def red_above_black(steps):
    frames = np.zeros((steps, 32, 32, 3), np.uint8)
    frames[:, :16, :, 0] = 255
    return frames


def robomimic(numbers=(0, 2, 10), version="1.4.1"):
    content = {
        "data@env_args": {"env_name": "Lift", "env_version": version, "type": 1, "env_kwargs": {"control_freq": 20}}
    }
    for number in numbers:
        arrays = {"actions": np.full((4, 7), number), "states": np.ones((4, 32)), "rewards": [0, 0, 1, 1.0]}
        arrays |= {"dones": [0, 0, 0, 1], "obs/object": np.ones((4, 10)), "obs/robot0_gripper_qpos": np.full((4, 2), 3)}
        arrays |= {"obs/robot0_eef_pos": np.full((4, 3), 1), "obs/robot0_eef_quat": np.full((4, 4), 2)}
        arrays |= {"obs/agentview_image": red_above_black(4), "next_obs/agentview_image": red_above_black(4)}
        arrays |= {"obs/agentview_depth": np.zeros((4, 84, 84, 1))}
        content |= {f"data/demo_{number}/{key}": array for key, array in arrays.items()}
    return content


def test_robomimic(hdf5, converted):
    masks = {"mask/train": [b"demo_0", b"demo_10"], "mask/valid": [b"demo_2"], "mask/20_percent": [b"demo_0"]}
    data = converted(hdf5("no_suffix", robomimic() | masks | {"data@total": 999}), *LOSSLESS)
    assert data["action"][::4, 0].tolist() == [0, 2, 10]
    assert data["observation.state"][0].tolist() == [1, 1, 1, 2, 2, 2, 2, 3, 3]
    assert (data["next.reward"].sum(), data["next.done"].sum(), data["sim_state"].shape) == (6, 3, (12, 32))
    assert np.array_equal(data.frames("agentview"), red_above_black(4))
    assert (data.meta("info")["fps"], data.meta("info")["splits"]) == (20, {"train": "0:1,2:3", "valid": "1:2"})
    assert set(data.report["left_out"]) == {"next_obs/agentview_image", "obs/agentview_depth"}
    assert data.meta("robopolicy")["mapping"]["gripper"] == {"closed": 1, "open": -1}


def test_mimicgen_keeps_its_nested_groups_and_an_empty_demo_is_skipped(hdf5, converted):
    nested = {"data/demo_0/datagen_info/object_poses/cube": np.tile(np.eye(4), (4, 1, 1)), "data/demo_1@num_samples": 0}
    data = converted(hdf5("core.hdf5", robomimic([0]) | nested))
    assert data.report["source_format"] == "a MimicGen HDF5"
    assert np.array_equal(data["extra.datagen_info.object_poses.cube"][3], np.eye(4))
    assert "demo_1 has no steps, and is left out." in data.report["notes"]


def test_simulator_versions_are_recorded_and_not_mixed_unasked(hdf5, converted, refused):
    hdf5("both/old.hdf5", robomimic([0], "1.2.0"))
    folder = hdf5("both/new.hdf5", robomimic([0], "1.5.1")).parent
    message = refused(folder)
    assert "1.2.0" in message and "1.5.1" in message
    ours = converted(folder, "--mix-versions").meta("robopolicy")
    assert [file["version"] for file in ours["source"]["facts"].values() if isinstance(file, dict)] == [
        "1.5.1",
        "1.2.0",
    ]
    assert ours["mapping"]["state"] == ["obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"]


def libero(observed_after, scene_size=12):
    """A system in which each action adds to the joints."""
    actions = RANDOM.integers(1, 9, (6, 7)).astype(float)
    joints = np.cumsum([np.zeros(7), *actions], axis=0)
    arrays = {"actions": actions, "obs/joint_states": joints[1:] if observed_after else joints[:-1]}
    arrays |= {"states": np.c_[np.arange(6), joints[:-1], np.zeros((6, scene_size))], "dones": np.arange(6) == 5}
    arrays |= {"obs/agentview_rgb": red_above_black(6)[:, ::-1]}
    return {f"data/demo_0/{key}": array for key, array in arrays.items()} | {
        "data@problem_info": {"language_instruction": "open the drawer"},
        "data@macros_image_convention": "opengl",
        "data@env_args": {"env_kwargs": {"control_freq": 20}},
    }


@pytest.mark.parametrize("observed_after", [True, False])
def test_a_libero_row_holds_what_was_seen_before_its_action(hdf5, converted, observed_after):
    data = converted(hdf5("task.hdf5", libero(observed_after)), *LOSSLESS)
    state = data["observation.state"]
    assert np.array_equal(state[1:], state[:-1] + data["action"][:-1])
    assert np.array_equal(state, data["sim_state"][:, 1:8])
    assert data.meta("robopolicy")["mapping"]["action_shift"] == observed_after
    assert data["next.done"][-1] and set(data.tasks) == {"open the drawer"}
    assert np.array_equal(data.frames("agentview"), red_above_black(6 - observed_after))


def test_a_libero_suite_has_scenes_of_different_sizes(hdf5, converted):
    hdf5("suite/a.hdf5", libero(True))
    data = converted(hdf5("suite/b.hdf5", libero(True, 30)).parent, "--action-shift", 0, "--upside-down", "none")
    assert (data.lengths, data.report["left_out"]) == ([6, 6], ["states"])
    assert data.frames("agentview")[0, -1, 0, 0] > 200


def test_raw_robosuite(hdf5, converted):
    content = {"data@env": "Lift", "data@env_info": {"control_freq": 20}, "data/demo_1@model_file": "<mujoco/>"}
    data = converted(
        hdf5("demo.hdf5", content | {"data/demo_1/states": np.ones((3, 9)), "data/demo_1/actions": np.ones((3, 7))})
    )
    assert (data.report["spec"]["fps"], data["observation.state"].shape) == (20, (3, 9))
    assert "simulator's own" in data.report["notes"][0]


def aloha(number, frames):
    arrays = {"action": np.full((3, 14), number), "observations/qpos": np.ones((3, 14)), "@sim": False}
    return arrays | {"observations/qvel": np.ones((3, 14)), "observations/images/cam_high": frames}


@pytest.mark.parametrize("storage", ["raw", "recorder's JPEG", "plain JPEG"])
def test_aloha_keeps_red_in_channel_0(hdf5, converted, storage):
    frames, extra = red_above_black(3), {}
    if storage != "raw":
        jpeg = cv2.imencode(".jpg", frames[0, ..., :: -1 if storage == "plain JPEG" else 1])[1]
        frames = np.pad(np.stack([jpeg] * 3), ((0, 0), (0, 50)))
    if storage == "recorder's JPEG":
        extra = {"@compress": True, "compress_len": np.full((1, 3), len(jpeg))}
    for number in (10, 2):
        folder = hdf5(f"aloha/episode_{number}.hdf5", aloha(number, frames) | extra).parent
    data = converted(folder, "--fps", 50)
    assert data["action"][::3, 0].tolist() == [2, 10]
    assert data.report["mapping"]["observation.state"] == ["observations/qpos"]
    assert np.allclose(data.frames("cam_high")[:, 4, 4], (255, 0, 0), atol=8)


def test_an_emptied_episode_file_is_not_passed_over(hdf5, refused):
    path = hdf5("aloha/episode_0.hdf5", aloha(1, red_above_black(3)))
    path.with_name("episode_1.hdf5").touch()
    assert "episode_1.hdf5 is damaged" in refused(path.parent, "--fps", 50)


def test_rewards_made_up_for_robomimics_loader_do_not_come_back(hdf5, converted):
    exported = converted(hdf5("episode_0.hdf5", aloha(1, red_above_black(3))), "--fps", 50, "--to", "robomimic").root
    with h5py.File(exported) as file:
        assert file["data/demo_0/rewards"].shape == (3,)
    columns = converted(exported).report["mapping"].keys()
    assert columns == {"observation.state", "action", "observation.images.cam_high", "extra.observations.qvel"}


def test_mobile_aloha_joins_the_base_to_the_action(hdf5, converted):
    path = hdf5("episode_0.hdf5", aloha(1, red_above_black(3)) | {"base_action": np.full((3, 2), 7)})
    assert converted(path, "--fps", 50)["action"][0].tolist() == [1] * 14 + [7, 7]
    assert converted(path, "--fps", 50, "--drop", "base_action")["action"].shape == (3, 14)


def test_d4rl_tells_endings_from_time_limits(hdf5, converted):
    rows = np.arange(9)
    arrays = {
        "observations": np.ones((9, 3)),
        "actions": np.ones((9, 2)),
        "rewards": rows,
        "infos/qpos": np.ones((9, 4)),
    }
    arrays |= {"terminals": rows == 2, "timeouts": rows == 6, "metadata/algorithm": "SAC"}
    data = converted(hdf5("hopper.hdf5", arrays), "--fps", 125)
    assert (data.lengths, data["observation.state"].shape) == ([3, 4, 2], (9, 3))
    assert (data["next.done"].tolist(), data["next.truncated"].tolist()) == (list(rows == 2), list(rows == 6))
    assert data["next.reward"].tolist() == rows.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari(tmp_path, monkeypatch, converted, storage):
    import minari
    from gymnasium.spaces import Box, Dict
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = {"observation": np.arange(8.0).reshape(4, 2), "pixels": red_above_black(4)}
    last = np.arange(3) == 2
    buffers = [
        EpisodeBuffer(
            observations=seen,
            actions=np.full((3, 2), index, np.float32),
            rewards=[0.0, 0.0, 1.0],
            terminations=list(last & (index == 0)),
            truncations=list(last & (index == 1)),
            infos={"success": np.arange(4) == 3},
        )
        for index in range(2)
    ]
    space = Dict(observation=Box(-9, 9, (2,), float), pixels=Box(0, 255, (32, 32, 3), np.uint8))
    minari.create_dataset_from_buffers(
        "toy-v0", buffers, observation_space=space, action_space=Box(-1, 1, (2,)), data_format=storage
    )
    data = converted(tmp_path / "toy-v0", "--fps", 10)
    assert data["observation.state"][:3].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert data["extra.next_observations.observation"][2].tolist() == [6, 7]
    flags = [np.flatnonzero(data[f"next.{name}"]).tolist() for name in ("done", "truncated", "success", "reward")]
    assert flags == [[2], [5], [2, 5], [2, 5]]
    assert np.allclose(data.frames("pixels", 1)[:, 4, 4], (255, 0, 0), atol=8)


@pytest.mark.parametrize("way", ["link", "link behind a soft link", "virtual", "raw storage"])
def test_hdf5_cannot_reach_into_another_file(hdf5, refused, way):
    other, path = hdf5("other.hdf5", {"secret": np.ones((4, 1))}), hdf5("source/demo.hdf5", robomimic([0]))
    key = "data/demo_0/obs/leak"
    with h5py.File(path, "a") as file:
        if way == "link":
            file[key] = h5py.ExternalLink(other, "secret")
        elif way == "link behind a soft link":
            file["elsewhere"], file[key] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/elsewhere/secret")
        elif way == "virtual":
            layout = h5py.VirtualLayout((4, 1), float)
            layout[:] = h5py.VirtualSource(other, "secret", (4, 1))
            file.create_virtual_dataset(key, layout)
        else:
            file.create_dataset(key, (4, 1), np.uint8, external=[(str(other), 0, 4)])
    assert "from another file" in refused(path)


def test_groups_that_hold_each_other(hdf5, refused):
    assert "hold each other" in refused(
        hdf5("loop.hdf5", robomimic([0]) | {"data/demo_0/obs/loop": h5py.SoftLink("/data")})
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (robomimic() | {"data/demo_10/obs/robot0_eef_pos": np.ones((3, 3))}, "In demo_10: .*has 4 rows"),
        (robomimic() | {"data/demo_10/actions": np.ones((4, 6))}, r"demo_10.*action has shape \(6,\)"),
        (robomimic() | {"data@env_args": "{not json"}, "damaged"),
        ({"data@total": 0}, "no episodes"),
        ({"data": np.ones(3)}, "no data/demo_N"),
        ({"weights/kernel": np.ones(3)}, "It is HDF5, and holds: weights"),
    ],
)
def test_bent_past_use(hdf5, refused, content, cause):
    assert re.search(cause, refused(hdf5("bent.hdf5", content)))


def test_truncated_empty_foreign_and_absent_files(tmp_path, hdf5, refused):
    path = hdf5("demo.hdf5", robomimic())
    for content, cause in ((path.read_bytes()[:9000], "truncated"), (b"", "is empty"), (b"<html>", "no format")):
        path.write_bytes(content)
        assert cause in refused(path)
    assert "does not exist" in refused(tmp_path / "absent")
