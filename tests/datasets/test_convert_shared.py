"""The real files. The figures are those of SOURCES.md, which other libraries measured."""

import numpy as np
import pytest

from robopolicy_datasets.dataset import open_dataset

SKIP = "--skip-missing-videos"


@pytest.mark.parametrize(
    ("source", "flags", "episodes", "frames", "action_sum", "cameras"),
    [
        ("lerobot_v30_so101_ros2", [], 6, 1782, 1596.870, ["wrist"]),
        ("lerobot_v21_koch_screwdriver", [SKIP], 5, 1217, -74278.521, []),
        ("lerobot_v20_gr1_sim", [SKIP], 5, 2096, -17347.797, ["ego_view"]),
        ("lerobot_v30_reachy2", [SKIP], 3, 899, 2095.773, []),
        ("zarr_pusht/pusht_cchi_v7_replay.zarr", ["--fps", 10], 206, 25650, 13395167.0, []),
        ("zarr_pusht/pusht_first10_with_images.zarr", ["--fps", 10], 10, 1347, 641455.0, ["img"]),
        ("hdf5_isaaclab_mimic", ["--fps", 20], 10, 2163, -178.068, []),
        ("rlds_bridge", ["--fps", 5], 50, 500, 2 * 179.192, ["image_0", "image_1", "image_2", "image_3"]),
    ],
)
def test_it_converts_whole(shared_data, converted, source, flags, episodes, frames, action_sum, cameras):
    def listing():
        return {file: file.stat().st_mtime_ns for file in (shared_data / source).rglob("*")}

    before = listing()
    data = converted(shared_data / source, *flags)
    assert listing() == before
    assert data["action"].sum() == pytest.approx(action_sum, abs=2e-3)
    dataset = data.in_lerobot()
    assert (dataset.num_episodes, len(dataset)) == (episodes, frames)
    assert [key for key in dataset[frames - 1] if "images" in key] == [f"observation.images.{name}" for name in cameras]

    if source.startswith("lerobot") and cameras:
        assert data.report["copied_clips"] == episodes
        assert np.array_equal(data.frames(cameras[0], 3), type(data)(shared_data / source).frames(cameras[0], 3))
    if "gr1" in source:  # Its annotation columns hold task numbers.
        assert open_dataset(data.root).tasks == open_dataset(shared_data / source).tasks
    if source == "rlds_bridge":
        assert data.meta("info")["splits"] == {"train": "0:25", "val": "25:50"}
        assert "put carrot on plate" in data.tasks and data.frames("image_3").max() < 5
    if "with_images" in source:  # Floats in 0..255, on a white table.
        assert np.median(data.frames("img")) > 250 > data.frames("img").mean()
    if "isaaclab" in source:
        assert data.meta("robopolicy")["source_episodes"][2:7] == ["demo_2", "demo_6", "demo_8", "demo_9", "demo_12"]
        assert data["next.success"].sum() == 10


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        ("lerobot_v21_koch_screwdriver", ["'screwdriver'", "'side'", "'top'", SKIP]),
        ("lerobot_v20_gr1_sim", ["'egoview'", SKIP]),
        ("lerobot_v30_reachy2", ["observation.image/chunk-000/file-000.mp4", SKIP]),
        ("lerobot_v30_so101_meta_only", ["metadata only", "data/chunk-000/file-000.parquet"]),
        ("zarr_pusht/pusht_cchi_v7_replay.zarr", ["--fps"]),
        ("zarr_pusht", ["several"]),
        ("hdf5_isaaclab_mimic/dataset.hdf5", ["--fps"]),
        ("rlds_bridge", ["--fps"]),
        ("calibration", ["no format"]),
        ("checkpoint_configs", ["no format"]),
        ("so101_model.tar.xz", ["no format"]),
    ],
)
def test_it_is_refused_with_its_cause(shared_data, refused, source, causes):
    message = refused(shared_data / source)
    assert [cause for cause in causes if cause not in message] == []


@pytest.mark.parametrize(("kept", "cause"), [(0.5, "cut short"), (0, "0 of its 25"), (None, "0 of the 1 shards")])
def test_an_rlds_shard_that_is_short_or_absent(shared_data, tmp_path, refused, kept, cause):
    (tmp_path / "rlds").mkdir()
    for file in (shared_data / "rlds_bridge/bridge_dataset/1.0.0").iterdir():
        content = file.read_bytes()
        if "-train." not in file.name:
            (tmp_path / "rlds" / file.name).write_bytes(content)
        elif kept is not None:
            (tmp_path / "rlds" / file.name).write_bytes(content[: int(len(content) * kept)])
    assert cause in refused(tmp_path / "rlds", "--fps", 5, "--camera", "none")
