import json

import av
import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robopolicy.spec import Spec
from robopolicy_datasets.episode import Episode
from robopolicy_datasets.writer import write_dataset

RED, BLUE = (255, 0, 0), (0, 0, 255)
FRONT = "observation.images.front"


def write_v21(root, episodes, features, fps=30):
    """`episodes` are dicts of columns. Laid out as LeRobot v2.1 does."""
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    info = {"codebase_version": "v2.1", "fps": fps, "features": features}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/{video_key}/episode_{episode_index:06d}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info))
    lines = []
    for index, columns in enumerate(episodes):
        pq.write_table(table := pa.table(columns), root / f"data/chunk-000/episode_{index:06d}.parquet")
        lines.append(json.dumps({"episode_index": index, "tasks": ["pick"], "length": len(table)}))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    return root


def write_video(path, frames, rate=30, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", rate=rate, options={"sc_threshold": "0"} | options)
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        output.mux(stream.encode())


def filled(steps, colour):
    return np.full((steps, 32, 32, 3), colour, np.uint8)


def ramp(steps, first=0):
    return filled(steps, 4) * np.arange(first, first + steps, dtype=np.uint8)[:, None, None, None]


def number(size=1, **fields):
    return {"dtype": "float32", "shape": [size], **fields}


def picture(kind):
    return {"dtype": kind, "shape": [32, 32, 3]}


def test_images_inside_parquet_keep_their_episode_bounds(tmp_path, converted):
    def episode(index, steps):
        png = cv2.imencode(".png", filled(1, (0, 0, 100 * index))[0])[1].tobytes()
        return {"action": [float(index)] * steps, FRONT: [{"bytes": png, "path": None}] * steps}

    episodes = [episode(index, steps) for index, steps in enumerate((3, 5, 4))]
    data = converted(write_v21(tmp_path / "v21", episodes, {"action": number(), FRONT: picture("image")}))
    dataset = data.in_lerobot(delta_timestamps={"action": [0, 1 / 30]})
    assert [(row["dataset_from_index"], row["dataset_to_index"]) for row in dataset.meta.episodes] == [
        (0, 3),
        (3, 8),
        (8, 12),
    ]
    assert [index for index in range(12) if dataset[index]["action_is_pad"].any()] == [2, 7, 11]
    assert np.allclose(data.frames("front", 2), (200, 0, 0), atol=4)


@pytest.mark.parametrize("target", ["lerobot-v2.1", "lerobot-v3"])
def test_a_cut_away_from_a_keyframe_leaks_no_frames(tmp_path, converted, target):
    spec = Spec(state=(), action=("",), fps=30, cameras={"front": (32, 32)})
    clips = [filled(7, RED), filled(6, BLUE)]
    episodes = [
        Episode(state=np.zeros((len(c), 0)), action=np.zeros((len(c), 1)), task="", images={"front": c}) for c in clips
    ]
    write_dataset(tmp_path / "v3", spec, episodes)
    write_video(next(tmp_path.glob("v3/videos/*/*/*.mp4")), np.concatenate(clips), g="30")

    data = converted(tmp_path / "v3", "--to", target)
    for index, clip in enumerate(clips):
        assert np.allclose(data.frames("front", index), clip, atol=8)
    counts = [len(list(av.open(file).decode(video=0))) for file in sorted(data.root.rglob("*.mp4"))]
    assert counts == [7, 6] if target == "lerobot-v2.1" else sum(counts) == 13


def test_reordered_frames_are_copied_and_joined_in_their_order(tmp_path, converted):
    root = write_v21(tmp_path / "v21", [{"action": np.zeros(20)}] * 3, {"action": number(), FRONT: picture("video")})
    for index in range(3):
        write_video(
            root / f"videos/{FRONT}/episode_{index:06d}.mp4", ramp(20, 20 * index), bf="3", b_strategy="0", crf="8"
        )
    data = converted(root)
    assert data.report["copied_clips"] == 3 and len(list(data.root.rglob("*.mp4"))) == 1
    assert [round(float(row[FRONT].mean()) * 255 / 4) for row in data.in_lerobot()] == list(range(60))


@pytest.mark.parametrize("damage", ["short", "truncated", "empty"])
def test_a_damaged_video_is_named(tmp_path, refused, damage):
    root = write_v21(tmp_path / "v21", [{"action": np.zeros(9)}], {"action": number(), FRONT: picture("video")})
    video = root / f"videos/{FRONT}/episode_000000.mp4"
    write_video(video, ramp(5 if damage == "short" else 9))
    if damage != "short":
        video.write_bytes(video.read_bytes()[: 900 * (damage == "truncated")])
    assert "episode_000000.mp4" in refused(root)


def test_frames_captured_slower_than_declared(tmp_path, converted):
    columns = {"action": np.zeros(60), "timestamp": np.arange(60) / 28}
    root = write_v21(tmp_path / "v21", [columns], {"action": number(), "timestamp": number(), FRONT: picture("video")})
    write_video(root / f"videos/{FRONT}/episode_000000.mp4", ramp(60), crf="8")
    data = converted(root)
    assert data.meta("info")["fps"] == 28
    assert "declares 30 fps, but its capture times show 28.0" in data.report["notes"][0]
    assert np.allclose(data["capture_time"], columns["timestamp"])
    assert round(float(data.in_lerobot()[59][FRONT].mean()) * 255 / 4) == 59


def test_episodes_at_other_rates_are_reported_and_keep_their_rows(tmp_path, converted):
    episodes = [{"action": np.zeros(12), "timestamp": np.arange(12) / rate} for rate in (60, 20)]
    data = converted(write_v21(tmp_path / "v21", episodes, {"action": number(), "timestamp": number()}))
    assert data.lengths == [12, 12]
    assert data.meta("robopolicy")["source"]["facts"]["episodes_at_other_rates"] == {"0": 60, "1": 20}
    assert "not captured at 30 fps: 0 (60), 1 (20)" in data.report["notes"][-1]


def test_split_columns_are_joined_with_their_names(tmp_path, converted):
    features = {
        "action.gripper": number(names=["jaw"]),
        "action.arm": number(2, names={"motors": ["pan", "lift"]}),
        "observation.state.arm": number(2, names=None),
        "observation.force": number(names=["z"]),
    }
    columns = {"action.gripper": [9.0], "action.arm": [[1.0, 2.0]], "observation.state.arm": [[3.0, 4.0]]}
    data = converted(write_v21(tmp_path / "v21", [columns | {"observation.force": [5.0]}], features))
    assert data["action"].tolist() == [[1, 2, 9]]
    assert (data.report["spec"]["action"], data.report["spec"]["state"]) == (["pan", "lift", "jaw"], ["", ""])
    assert data.meta("info")["features"]["observation.force"]["names"] == ["z"]


@pytest.fixture
def full(tmp_path):
    random = np.random.default_rng(0)
    spec = Spec(state=("pan", "jaw"), action=("pan", "jaw"), fps=15, units="degrees", cameras={"front": (32, 32)})
    episodes = [
        Episode(
            state=random.random((4, 2)),
            action=random.random((4, 2)),
            task=["grasp", "grasp", "lift ½", "lift ½"] if index else "wait",
            images={"front": random.integers(0, 256, (4, 32, 32, 3), np.uint8)},
            reward=random.random(4),
            success=np.arange(4) > index,
            terminated=index != 1,
            truncated=index == 1,
            split="valid" if index == 1 else "train",
        )
        for index in range(3)
    ]
    write_dataset(tmp_path / "full", spec, episodes, lossless=True)
    return tmp_path / "full"


@pytest.mark.parametrize("target", ["lerobot-v2.1", "robomimic"])
def test_there_and_back_changes_nothing(full, converted, stored, target):
    original, exported = stored(full), converted(full, "--to", target)
    back = converted(exported.root, "--codec", "lossless")
    for column in original.meta("info")["features"].keys() - {FRONT}:
        assert np.array_equal(back[column], original[column]), column
    assert np.array_equal(back.frames("front", 2), original.frames("front", 2))
    assert back.tasks == original.tasks
    assert back.meta("info")["splits"] == {"train": "0:1,2:3", "valid": "1:2"}
    assert back.meta("robopolicy")["spec"] == original.meta("robopolicy")["spec"]


def test_robomimic_gets_what_its_loader_reads(full, converted):
    with h5py.File(converted(full, "--to", "robomimic").root) as file:
        assert file["data"].attrs["total"] == 12 and file["data/demo_1"].attrs["num_samples"] == 4
        assert json.loads(file["data"].attrs["env_args"]).keys() == {"env_name", "type", "env_kwargs"}
        assert file["mask/valid"][()].tolist() == [b"demo_1"]
        assert file["data/demo_0/dones"][()].tolist() == [0, 0, 0, 1]
        assert file["data/demo_0/obs/front_image"].shape == (4, 32, 32, 3)


def test_lerobots_own_upgrade_accepts_the_v21_export(full, converted, stored):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    exported = converted(full, "--to", "lerobot-v2.1", "--codec", "h264")
    convert_dataset("local/test", root=exported.root, push_to_hub=False)
    assert exported.meta("info")["codebase_version"] == "v3.0"
    assert np.allclose(exported.in_lerobot()[11]["action"], stored(full)["action"][11])


def test_units_travel_and_are_never_relabelled(full, converted, refused):
    assert converted(full).report["spec"]["units"] == "degrees"
    assert "calibration" in refused(full, "--units", "radians")


def test_the_output_cannot_lie_in_the_source(full, cli):
    assert "inside the source" in cli("data", "convert", full, full / "again").err
    assert sorted(path.name for path in full.iterdir()) == ["data", "meta", "videos"]
