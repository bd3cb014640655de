import numpy as np

from robopolicy.evaluation.rollouts import Player
from robopolicy_sims import make_expert, make_task


def test_warp_grasps_carries_and_places_as_mujoco_does_under_randomisation():
    name, ids, runs = "so101-pick-place,randomize=0.5", np.arange(2), []
    for physics in ("mujoco", "warp"):
        task, expert = make_task(name, 2, (), physics=physics), make_expert(name)
        player, live, path = Player(task, expert), ids, []
        player.start(ids, ids)
        while len(live):
            played = player.play(live, expert.sample(player.observation(live))[:, 0])
            assert not played.truncated.any()
            live = live[~played.ended]
            path.append(np.hstack([task.tools[0], task.world.places(ids)[:, 0]]))
        runs.append(np.array(path))
    steps = min(map(len, runs))
    assert abs(len(runs[0]) - len(runs[1])) <= 5
    gaps = np.abs(runs[0][:steps] - runs[1][:steps])  # metres, of the tool and then of the cube
    assert 0 < gaps[:15].max() < 1e-4 and gaps[..., 3:].max() < 0.005
