import numpy as np
import pytest

from robopolicy_datasets.dataset import open_dataset
from robopolicy_datasets.decoding import decode

from .arm_data import identity, open_with_lerobot, reach, snapshot, write


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    episodes = []
    for number, idle in enumerate([(0, 0), (14, 0), (12, 9)]):
        frames = 20 + sum(idle)
        success = (np.arange(frames) == frames - 1) & (number != 1)
        fields = {
            "success": success,
            "reward": 2.0 * success,
            "terminated": True,
            "extras": {"step": np.arange(frames)},
        }
        episodes.append(reach(number, idle=idle, task=f"task {number}", **fields))
    return write(tmp_path_factory.mktemp("arm") / "data", episodes)


def test_trimming_keeps_rows_frames_and_labels_together(cli, root, tmp_path):
    before, out = snapshot(root), tmp_path / "out"
    assert cli("data", "check", root).status == 1
    result = cli("data", "clean", root, out, "--trim-idle", "--json").json
    source, cleaned = open_dataset(root), open_dataset(out)
    assert cleaned.spec == source.spec
    for old, new, (start, stop) in zip(source.episodes, cleaned.episodes, [(0, 20), (11, 34), (9, 38)], strict=True):
        kept = cleaned.column(new, "step")[0, 0], stop
        assert start - 1 <= kept[0] <= start  # It may go back to a keyframe.
        assert cleaned.column(new, "step")[:, 0].tolist() == list(range(*kept))
        assert np.array_equal(cleaned.column(new, "action"), source.column(old, "action")[slice(*kept)])
        # The very same pixels: the video was copied.
        assert np.array_equal(
            list(decode(cleaned.clip(new, "top"))), list(decode(source.clip(old, "top")))[slice(*kept)]
        )
        for key in ("next.success", "next.reward", "next.done"):
            assert cleaned.column(new, key)[-1] == cleaned.column(new, key).sum() == source.column(old, key).sum()
    assert result["trimmed_frames"] == 95 - result["frames"]
    assert cli("data", "check", out).status == 0
    assert snapshot(root) == before


@pytest.mark.parametrize("flags", [("--drop", 1), ("--drop-failed",)])
def test_dropping_renumbers_the_rest(cli, root, tmp_path, flags):
    result = cli("data", "clean", root, tmp_path / "out", *flags, "--json").json
    assert (result["kept"], result["dropped"], result["frames"]) == ([0, 2], [1], 61)
    row = open_with_lerobot(tmp_path / "out")[23]
    assert (row["episode_index"], row["task"]) == (1, "task 2")
    assert identity(255 * row["observation.images.top"].permute(1, 2, 0).numpy()) == (2, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "Say what to clean"), (("--drop", 3), "no episode 3"), (("--drop", 0, 1, 2), "every episode")],
)
def test_mistakes_write_nothing(cli, root, tmp_path, flags, message):
    outcome = cli("data", "clean", root, tmp_path / "out", *flags)
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert message in outcome.err


def test_the_source_is_never_the_output(cli, root):
    before = snapshot(root)
    assert "already exists" in cli("data", "clean", root, root, "--trim-idle").err
    assert "inside the source" in cli("data", "clean", root, root / "clean", "--trim-idle").err
    assert snapshot(root) == before


def test_a_real_recording_without_its_videos(cli, shared_data, tmp_path):
    words = ("data", "clean", shared_data / "lerobot_v21_koch_screwdriver", tmp_path / "out", "--trim-idle")
    assert "--skip-missing-videos" in cli(*words).err
    result = cli(*words, "--skip-missing-videos", "--json").json
    assert result["episodes"] == 5
    assert 0 < result["trimmed_frames"] < 0.25 * 1217
    assert cli("data", "check", tmp_path / "out").status == 0
