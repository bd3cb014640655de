"""Cameras through MuJoCo's OpenGL renderer, for scenes with meshes and textures."""

import copy
import importlib
import os
import weakref
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from robopolicy.arrays import Floats, Ints, Pixels
from robopolicy.errors import UserError, import_extra
from robopolicy.images import resize
from robopolicy.spec import ImageSize
from robopolicy_sims.looks import FAR, Looks

_MOST_FACES = 600  # in each mesh; without a GPU, drawing takes time in proportion to them
_NEAR = 0.004  # metres
_LARGEST = 1280  # pixels on a side of what is drawn
_POSES = ("geom_xpos", "geom_xmat", "cam_xpos", "cam_xmat")


class OpenGlPainter:
    """A scene with no lights of its own is lit as the ray caster lights it."""

    def __init__(self, batch: Batch, looks: Looks) -> None:
        self._poses, self._looks = {name: batch.bind(name) for name in _POSES}, looks
        self._model = model = copy.copy(batch.model)  # The physics keeps the meshes as they are.
        _simplify_meshes(model)
        model.vis.global_.offwidth = model.vis.global_.offheight = _LARGEST
        model.vis.quality.offsamples = 0
        model.vis.map.znear, model.vis.map.zfar = _NEAR / model.stat.extent, FAR / model.stat.extent
        self._data, self._scene, self._options = mujoco.MjData(model), mujoco.MjvScene(model, 2000), mujoco.MjvOption()
        mujoco.mj_forward(model, self._data)
        self._options.sitegroup[:] = 0
        self._window = _open_context()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        weakref.finalize(self, _close, self._window, self._context)
        self._context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

    def render(self, camera: str, size: ImageSize, ids: Ints) -> Pixels:
        """Small images are drawn at twice their size, so that each pixel averages four."""
        drawn = (2 * size[0], 2 * size[1]) if max(size) <= 160 else size
        return resize(np.stack([self._draw(camera, drawn, env)[0] for env in ids]), size)

    def depth(self, camera: str, size: ImageSize, ids: Ints) -> Floats:
        nearness = np.stack([self._draw(camera, size, env)[1] for env in ids])
        return np.asarray(_NEAR * FAR / (_NEAR + nearness * (FAR - _NEAR)))

    def _draw(self, camera: str, size: ImageSize, env: int) -> tuple[Pixels, Floats]:
        if max(size) > _LARGEST:
            raise UserError(f"The renderer opengl draws at most {_LARGEST} pixels on a side, not {max(size)}.")
        model, scene, view = self._model, self._scene, mujoco.MjvCamera()
        view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(camera).id
        for name, poses in self._poses.items():
            getattr(self._data, name)[:] = poses[env]
        model.geom_rgba[:, :3] = self._looks.colours[env]
        mujoco.mjv_updateScene(model, self._data, self._options, None, view, mujoco.mjtCatBit.mjCAT_ALL, scene)
        if not model.nlight:
            self._light(env)
        frame = mujoco.MjrRect(0, 0, size[1], size[0])
        pixels, nearness = np.empty((*size, 3), np.uint8), np.empty(size, np.float32)
        self._window.make_current()
        mujoco.mjr_render(frame, scene, self._context)
        mujoco.mjr_readPixels(pixels, nearness, frame, self._context)
        if mujoco.mjtTexture.mjTEXTURE_SKYBOX not in model.tex_type:
            pixels[nearness == 0] = 255 * self._looks.sky[env]
        return pixels[::-1], nearness[::-1]

    def _light(self, env: int) -> None:
        """One lamp, and a negative one opposite, which darkens the faces that are turned away."""
        self._scene.nlight, towards = 2, self._looks.light[env]
        strength = np.linalg.norm(towards)
        for lamp, sign in zip(self._scene.lights, (1, -1), strict=False):
            lamp.type, lamp.headlight, lamp.castshadow = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, 0, 0
            lamp.dir, lamp.specular = -sign * towards / strength, (0, 0, 0)
            lamp.diffuse, lamp.ambient = np.full(3, sign * strength), np.full(3, self._looks.ambient[env] / 2)


def _open_context() -> Any:
    backend = os.environ.get("MUJOCO_GL") or "osmesa"
    try:
        window = importlib.import_module(f"mujoco.{backend}").GLContext(16, 16)
        window.make_current()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"OpenGL did not start with {backend} ({error}). On Debian, run: apt install libosmesa6. "
            "Or set MUJOCO_GL to egl, glfw or cgl."
        ) from error
    return window


def _close(window: Any, context: mujoco.MjrContext) -> None:
    """Freed at any other time, its buffers would be taken from whichever painter drew last."""
    window.make_current()
    context.free()
    window.free()


def _simplify_meshes(model: mujoco.MjModel) -> None:
    """In place, since fewer faces fit where more were. A mesh with texture coordinates is left alone."""
    for mesh in np.flatnonzero((model.mesh_facenum > 2 * _MOST_FACES) & (model.mesh_texcoordadr < 0)):
        first_point, first_face = model.mesh_vertadr[mesh], model.mesh_faceadr[mesh]
        points = model.mesh_vert[first_point:][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[first_face:][: model.mesh_facenum[mesh]]
        fewer_points, fewer = import_extra("fast_simplification", "meshes").simplify(
            points, faces, target_count=_MOST_FACES
        )
        count = len(fewer)
        if count > model.mesh_normalnum[mesh]:
            continue
        points[: len(fewer_points)], faces[:count], model.mesh_facenum[mesh] = fewer_points, fewer, count
        a, b, c = fewer_points[fewer].swapaxes(0, 1)
        normals = np.cross(b - a, c - a)
        model.mesh_normal[model.mesh_normaladr[mesh] :][:count] = normals / np.linalg.norm(
            normals, axis=1, keepdims=True
        ).clip(1e-20)
        model.mesh_facenormal[first_face:][:count] = np.arange(count)[:, None]
