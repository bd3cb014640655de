import shutil

import numpy as np
import pytest

from robopolicy_datasets.cache import load_frames

from .arm_data import DATA, EPISODES, VIDEO, edit_column, edit_json, reach, snapshot, write


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("arm") / "data", [reach(number) for number in range(3)])


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


@pytest.fixture
def faults(cli):
    """Run the check, and return the places of each kind of fault as (episode, first frame, last frame)."""

    def run(root):
        outcome, found = cli("data", "check", root, "--json"), {}
        for fault in outcome.json["faults"]:
            assert fault["fix"]
            places = [(place["episode"], *(place["frames"] or ())) for place in fault["places"]]
            found.setdefault(fault["kind"], []).extend(places)
        assert outcome.status == (1 if found else 0)
        return found

    return run


def test_a_clean_dataset_has_no_findings_and_is_not_touched(cli, root):
    before = snapshot(root)
    outcome = cli("data", "check", root)
    assert outcome.status == 0
    assert "no faults, no warnings" in " ".join(outcome.out.split())
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("name", "kinds", "mentions"),
    [
        ("lerobot_v30_so101_ros2", {"never-moves"}, ["episodes 0, 1, 2, 3, 4, 5"]),
        ("lerobot_v21_koch_screwdriver", {"missing-video"}, ["'screwdriver'", "'side'", "'top'"]),
        (
            "lerobot_v20_gr1_sim",
            {"missing-video", "missing-column", "constant-joint"},
            ["'egoview' is missing", "'frame_index'", "'valid' is listed as a task"],
        ),
        (
            "lerobot_v30_reachy2",
            {"missing-video", "wrong-total", "constant-joint"},
            ["total_frames is 14983, but there are 899", "have no names", "channels first"],
        ),
        ("lerobot_v30_so101_meta_only", {"missing-video", "missing-data"}, ["and 42 more"]),
    ],
)
def test_real_datasets_show_their_known_faults(cli, shared_data, name, kinds, mentions):
    outcome = cli("data", "check", shared_data / name)
    assert outcome.status == 1
    assert {line.split()[1].rstrip(":") for line in outcome.out.splitlines() if line.startswith("fault ")} == kinds
    assert [mention for mention in mentions if mention not in " ".join(outcome.out.split())] == []


def nan(episode):
    episode.action[5:7, 0] = np.inf, np.nan


def frozen_camera(episode):
    episode.images["top"][10:] = episode.images["top"][9]


def limp_arm(episode):
    episode.state[:] = episode.state[0] + np.random.default_rng(0).integers(0, 2, episode.state.shape) * 0.088


def copied_state(episode):
    episode.action[:] = episode.state


def wrapped_ticks(episode):
    episode.state[:, 1] = (4045 + 5 * np.arange(20)) % 4096  # ... 4090, 4095, 4 ...


def wrapped_degrees(episode):
    episode.state[:, 1] = (150 + 4 * np.arange(20) + 180) % 360 - 180


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (nan, {"nan": [(1, 5, 6)]}),
        (frozen_camera, {"frozen-camera": [(1, 9, 19)]}),
        (limp_arm, {"never-moves": [(1,)]}),
        (copied_state, {"action-repeats-state": [(1,)]}),
        (wrapped_ticks, {"encoder-wrap": [(1, 11, 11)]}),
        (wrapped_degrees, {"encoder-wrap": [(1, 8, 8)]}),
    ],
)
def test_a_fault_in_one_episode_is_placed_exactly(faults, tmp_path, spoil, expected):
    episodes = [reach(number) for number in range(3)]
    spoil(episodes[1])
    assert faults(write(tmp_path / "data", episodes)) == expected


def test_a_frozen_camera_is_found_through_lossy_video_of_a_noisy_scene(faults, tmp_path):
    random = np.random.default_rng(0)
    scene = np.kron(random.integers(30, 220, (12, 16, 3)), np.ones((20, 20, 1)))
    live = np.array([np.roll(scene, frame, 1) + random.normal(0, 3, scene.shape) for frame in range(30)], np.uint8)
    stuck = live[np.minimum(np.arange(30), 10)]
    episodes = [reach(0, 30, images={"top": live}), reach(1, 30, images={"top": stuck})]
    for codec in ("h264", "av1"):
        found = faults(write(tmp_path / codec, episodes, codec=codec))
        assert list(found) == ["frozen-camera"]
        assert {episode for episode, *_ in found["frozen-camera"]} == {1}


def test_a_long_idle_start_is_a_fault_and_a_still_picture_during_it_is_not(faults, tmp_path):
    waiting = reach(1, idle=(15, 0))
    waiting.images["top"][:15] = waiting.images["top"][15]
    assert faults(write(tmp_path / "data", [reach(0, idle=(5, 15)), waiting])) == {"idle-start": [(1, 0, 13)]}


def test_a_joint_that_only_flickers_by_a_tick_is_named(cli, tmp_path):
    episodes = [reach(number, camera=False) for number in range(2)]
    for episode in episodes:
        episode.state[:, 1] = 12.5 + np.arange(20) % 2 * 0.088
    (fault,) = cli("data", "check", write(tmp_path / "data", episodes), "--json").json["faults"]
    assert fault["kind"] == "constant-joint"
    assert fault["message"].endswith(": wrist.pos.")


@pytest.mark.parametrize("rate", [28, 60, 20])
def test_another_rate_than_declared_is_measured(cli, tmp_path, rate):
    root = write(tmp_path / "data", [reach(0, 100, camera=False)], fps=30)
    edit_column(root / DATA, "timestamp", lambda _: np.arange(100) / rate)
    (fault,) = cli("data", "check", root, "--json").json["faults"]
    assert fault["kind"] == "rate-drift"
    assert f"{rate}.0 fps, not the declared 30" in fault["message"]


def test_capture_times_may_jitter_but_not_drift(faults, tmp_path):
    jitter = np.random.default_rng(0).normal(0, 0.005, 20)
    times = [1e9 + np.arange(20) / rate + jitter for rate in (10.1, 8)]
    episodes = [reach(number, camera=False, extras={"capture_time": times[number]}) for number in range(2)]
    assert faults(write(tmp_path / "data", episodes)) == {"rate-drift": [(1, 3, 19)]}


def shift(path, key, rows, by):
    def edit(values):
        values[rows] += by
        return values

    return lambda root: edit_column(root / path, key, edit)


def wrong_total(root):
    edit_json(root / "meta/info.json", lambda info: info.update(total_episodes=7))


def stale_statistics(root):
    edit_json(root / "meta/stats.json", lambda stats: stats["action"].update(std=[1, 1, 1]))


def shorter_video(root):
    shutil.copy(write(root.parent / "short", [reach(0), reach(1), reach(2, 15)]) / VIDEO, root / VIDEO)


def pixels(root):
    return load_frames(root, cameras=None, image_size=(32, 48)).images["top"]


OFFSET = "videos/observation.images.top/from_timestamp"


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (wrong_total, {"wrong-total": []}),
        (stale_statistics, {"wrong-statistics": []}),
        (lambda root: (root / "meta/stats.json").unlink(), {"wrong-statistics": []}),
        (shift(EPISODES, "dataset_from_index", 2, 1), {"wrong-offset": [(2,)]}),
        (shift(DATA, "index", slice(45, 47), 3), {"wrong-offset": [(2, 5, 6)]}),
        (shift(EPISODES, OFFSET, 2, 0.001), {"wrong-offset": [(2,)]}),
        (shift(EPISODES, OFFSET, 2, -0.3), {"wrong-offset": [(2,)]}),
        (shift(EPISODES, "data/file_index", 2, 1), {"missing-data": [(2,)]}),
        (lambda root: shutil.rmtree(root / "meta/episodes"), {"unreadable": []}),
    ],
)
def test_wrong_metadata_is_found_and_repair_mends_it(cli, faults, root, original, tmp_path, damage, expected):
    damage(root)
    assert faults(root) == expected
    assert cli("data", "repair", root, tmp_path / "mended").status == 0
    assert faults(tmp_path / "mended") == {}
    mended, whole = snapshot(tmp_path / "mended"), snapshot(original)
    assert {file.name for file in whole if mended[file] != whole[file]} <= {"robopolicy.json", "file-000.mp4"}
    assert np.array_equal(pixels(tmp_path / "mended"), pixels(original))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (shorter_video, {"short-video": [(2, 15, 19)]}),
        (lambda root: (root / VIDEO).write_bytes(b"not a video"), {"damaged-video": [(0,), (1,), (2,)]}),
        (lambda root: (root / DATA).write_bytes(b""), {"unreadable": [(0,), (1,), (2,)]}),
        (shift(DATA, "timestamp", slice(27, 40), 0.3), {"time-gap": [(1, 7, 7)]}),
        (shift(DATA, "task_index", 25, 4), {"unknown-task": [(1,)]}),
    ],
)
def test_damaged_files_are_faults(faults, root, damage, expected):
    damage(root)
    assert faults(root) == expected


def test_a_folder_that_is_no_dataset_is_a_mistake_and_not_a_fault(cli, tmp_path):
    outcome = cli("data", "check", tmp_path)
    assert outcome.status == 2
    assert "data convert" in outcome.err


def test_the_heading_of_a_pushed_object_is_no_reason_to_drop_episodes(cli, shared_data, tmp_path):
    cli("data", "convert", shared_data / "zarr_pusht/pusht_first10_with_images.zarr", tmp_path / "out", "--fps", 10)
    outcome = cli("data", "check", tmp_path / "out", "--json")
    assert outcome.json["faults"] == []
    (wraps,) = [warning["places"] for warning in outcome.json["warnings"] if warning["kind"] == "angle-wrap"]
    assert {place["episode"] for place in wraps} == {1, 4}
    assert not {1, 4} & set(cli("data", "info", tmp_path / "out", "--json").json["drop"])
