"""Small datasets of a made-up three-joint arm, and ways to damage them, for the tests of the dataset commands."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robopolicy.spec import Spec
from robopolicy_datasets.episode import Episode
from robopolicy_datasets.writer import write_dataset

JOINTS = ("shoulder.pos", "wrist.pos", "gripper.pos")
FPS = 10
VIDEO = "videos/observation.images.top/chunk-000/file-000.mp4"
DATA = "data/chunk-000/file-000.parquet"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def pictures(number, frames):
    """Red tells the episode and green the frame."""
    colours = np.array([(20 * number % 250, 6 * frame % 250, 0) for frame in range(frames)], np.uint8)
    return np.broadcast_to(colours[:, None, None], (frames, 32, 48, 3)).copy()


def identity(picture):
    """The episode and frame that one of `pictures` shows."""
    red, green, _ = picture.reshape(-1, 3).mean(0)
    return round(red / 20), round(green / 6)


def reach(number, frames=20, *, idle=(0, 0), camera=True, **fields):
    """The arm moves steadily from a random start; each action is the next state. `idle` adds rest at either end."""
    start = np.random.default_rng(number).uniform(-10, 10, 3)
    path = np.pad(np.linspace(start, (60, -40, 80), frames + 1), (idle, (0, 0)), "edge").astype(np.float32)
    images = {"top": pictures(number, len(path) - 1)} if camera else {}
    return Episode(**{"state": path[:-1].copy(), "action": path[1:].copy(), "task": "reach", "images": images} | fields)


def write(path, episodes, fps=FPS, **options):
    cameras = {name: frames.shape[1:3] for name, frames in episodes[0].images.items()}
    spec = Spec(state=JOINTS, action=JOINTS, fps=fps, units="degrees", cameras=cameras)
    write_dataset(path, spec, episodes, **options)
    return path


def edit_json(path, edit):
    value = json.loads(path.read_text())
    edit(value)
    path.write_text(json.dumps(value))


def edit_column(path, key, edit):
    table = pq.read_table(path)
    values = pa.array(edit(table[key].to_numpy().copy()), table[key].type)
    pq.write_table(table.set_column(table.column_names.index(key), key, values), path)


def snapshot(root):
    return {file.relative_to(root): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def open_with_lerobot(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/test", root=root, video_backend="pyav")
