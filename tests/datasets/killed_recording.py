"""Record with LeRobot's own writer and die without finalizing. Run as: python killed_recording.py FOLDER

Frame f of episode e has the state (e, f) and a picture whose red level is 20 e and whose green level is 10 f.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def create(root, picture, **options):
    features = {
        "intervention": {"dtype": "bool", "shape": (1,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": ["a.pos", "b.pos"]},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["a.pos", "b.pos"]},
        "observation.images.top": {"dtype": picture, "shape": (64, 64, 3), "names": ["height", "width", "channels"]},
    }
    return LeRobotDataset.create("local/killed", 10, features, root=root, video_backend="pyav", **options)


def record(dataset, episode, *, save=True):
    for frame in range(6 + episode):
        dataset.add_frame(
            {
                "intervention": np.array([frame == 2]),
                "action": np.array([episode + 0.5, frame + 1], np.float32),
                "next.success": np.array([frame == 5 + episode]),
                "observation.state": np.array([episode, frame], np.float32),
                "observation.images.top": np.full((64, 64, 3), (20 * episode, 10 * frame, 0), np.uint8),
                "task": f"task {episode % 2}",
            }
        )
    if save:
        dataset.save_episode()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    first_session = create(folder / "resumed", "video")
    record(first_session, 0)
    first_session.finalize()
    recordings = [
        (create(folder / "video", "video"), range(2)),
        (create(folder / "image", "image"), range(12)),  # Past ten episodes, part of the episode list is written.
        (create(folder / "unencoded", "video", batch_encoding_size=5), range(2)),
        (LeRobotDataset.resume("local/killed", root=folder / "resumed", video_backend="pyav"), range(1, 3)),
    ]
    for dataset, episodes in recordings:
        for episode in episodes:
            record(dataset, episode)
        record(dataset, episodes.stop, save=False)
    os.kill(os.getpid(), signal.SIGKILL)
