import numpy as np
import pytest

from robopolicy.evaluation.rollouts import Player
from robopolicy_sims import make_expert, make_task

TASK, SIZE = "so101-pick-place", (48, 64)


def mujocos_own_rays(task, camera):
    """The geom under each of the four rays of every pixel, by MuJoCo's ray caster: (envs, height, width, 4)."""
    view, (rows, columns) = task.world.model.camera(camera), (2 * SIZE[0], 2 * SIZE[1])
    pitch = 2 * np.tan(np.radians(view.fovy[0]) / 2) / rows
    v, u = np.meshgrid(rows / 2 - 0.5 - np.arange(rows), np.arange(columns) + 0.5 - columns / 2, indexing="ij")
    rays = np.stack([u.ravel() * pitch, v.ravel() * pitch, -np.ones(u.size)], axis=1)
    axes = task.world.batch.cam_xmat[:, view.id].reshape(-1, 3, 3)
    _, geoms = task.world.batch.ray(task.world.batch.cam_xpos[:, view.id, None], rays @ axes.swapaxes(1, 2))
    return geoms.reshape(-1, SIZE[0], 2, SIZE[1], 2).transpose(0, 1, 3, 2, 4).reshape(-1, *SIZE, 4)


@pytest.mark.parametrize("camera", ["front", "wrist"])
@pytest.mark.parametrize("steps", [0, 45])
def test_every_pixel_shows_what_mujocos_own_rays_hit(camera, steps):
    task, expert, ids = make_task(TASK, 16, {camera: SIZE}), make_expert(TASK), np.arange(16)
    player = Player(task, expert)
    player.start(ids, ids)
    for _ in range(steps):
        player.play(ids, expert.sample(player.observation(ids))[:, 0])
    pixels, geoms = task.observe(ids).images[camera][:, 0].astype(float), mujocos_own_rays(task, camera)

    # Shading scales a colour and leaves its hue, so compare hues wherever all four rays meet one shape.
    inside = (geoms == geoms[..., :1]).all(axis=-1) & (geoms[..., 0] >= 0)
    expected = task.world.model.geom_rgba[geoms[inside][:, 0], :3]
    hue_error = pixels[inside] / pixels[inside].sum(1, keepdims=True) - expected / expected.sum(1, keepdims=True)
    assert np.mean(np.abs(hue_error).max(axis=1) > 0.04) < 1e-4
    assert (geoms == task.world.model.geom("cube").id).all(axis=-1).sum() > 50


def test_a_millimetre_of_movement_changes_the_image():
    task, ids = make_task(TASK, 2, ["front"]), np.arange(2)
    task.reset(ids, np.array([3, 3]))
    task.world.batch.qpos[1, 7] += 0.001
    first, second = task.observe(ids).images["front"]
    assert 0 < np.mean(first != second) < 0.02
