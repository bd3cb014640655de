"""Cameras without OpenGL: casts rays at boxes and cylinders, for a batch of simulations at once.

Each shape is tested only against the pixels inside its projected bounds, in loops without branches that compile to
vector instructions. Every pixel averages 2 x 2 rays, so an object's position shows to a fraction of a pixel.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import mujoco
import numpy as np
from mujoco.batch import Batch
from numba import njit

from robopolicy.arrays import Ints, Pixels
from robopolicy.spec import ImageSize

_LIGHT = np.array([0.36, -0.24, 0.9], np.float32)  # unit vector towards the light
_SKY = np.array([0.8, 0.84, 0.9], np.float32)
_PLANE_HALF_DEPTH = 0.01  # metres; a plane is drawn as a slab under its surface
_NEAR = 1e-3  # metres
_FRAMES_PER_THREAD = 8  # below this, handing work to a thread costs more than it saves

_threads = ThreadPoolExecutor(os.cpu_count())
_compile = njit(cache=True, nogil=True, fastmath={"contract", "arcp", "nnan", "nsz"}, error_model="numpy")


class RayCaster:
    def __init__(self, model: mujoco.MjModel, batch: Batch) -> None:
        kinds = mujoco.mjtGeom
        if not np.isin(model.geom_type, [kinds.mjGEOM_BOX, kinds.mjGEOM_CYLINDER, kinds.mjGEOM_PLANE]).all():
            raise ValueError("The ray caster draws only boxes, cylinders and planes.")
        self._model, self._threads = model, batch.nthread
        self._poses = [batch.bind(name) for name in ("cam_xpos", "cam_xmat", "geom_xpos", "geom_xmat")]
        self._is_cylinder = model.geom_type == kinds.mjGEOM_CYLINDER
        is_plane = model.geom_type == kinds.mjGEOM_PLANE
        self._half_sizes = np.where(self._is_cylinder[:, None], model.geom_size[:, [0, 0, 1]], model.geom_size)
        self._half_sizes[is_plane, 2] = _PLANE_HALF_DEPTH
        self._sink = np.where(is_plane, _PLANE_HALF_DEPTH, 0.0)

    def render(self, camera: str, size: ImageSize, ids: Ints) -> Pixels:
        """(B, height, width, 3) from the model's camera of that name, at the poses that the batch last computed."""
        view = self._model.camera(camera)
        images = np.empty((len(ids), *size, 3), np.uint8)
        scene = (*self._poses, self._half_sizes, self._sink, self._is_cylinder, self._model.geom_rgba)
        half_height = np.tan(np.radians(view.fovy[0]) / 2)
        shares = max(1, min(self._threads, len(ids) // _FRAMES_PER_THREAD))
        jobs = [
            (out, envs, view.id, half_height, *scene)
            for out, envs in zip(np.array_split(images, shares), np.array_split(ids, shares), strict=True)
        ]
        others = [_threads.submit(_render, *job) for job in jobs[1:]]
        _render(*jobs[0])
        for other in others:
            other.result()
        return images


@_compile  # type: ignore[untyped-decorator]
def _render(
    images: Pixels,
    ids: Ints,
    camera: int,
    half_height: float,
    cam_xpos: np.ndarray,
    cam_xmat: np.ndarray,
    geom_xpos: np.ndarray,
    geom_xmat: np.ndarray,
    half_sizes: np.ndarray,
    sink: np.ndarray,
    is_cylinder: np.ndarray,
    rgba: np.ndarray,
) -> None:
    rows, columns = 2 * images.shape[1], 2 * images.shape[2]
    pitch = 2 * half_height / rows  # between rays, on the image plane at distance 1
    depth, colour = np.empty((rows, columns), np.float32), np.empty((rows, columns), np.uint32)
    axes, origin, half = np.empty((3, 3), np.float32), np.empty(3, np.float32), np.empty(3, np.float32)
    shades = np.empty(3, np.uint32)
    for frame, env in enumerate(ids):
        depth[:], colour[:] = np.float32(1e9), _pack(_SKY, 1.0)
        eye, eye_axes = cam_xpos[env, camera], cam_xmat[env, camera]
        for geom in range(len(half_sizes)):
            rotation = geom_xmat[env, geom]
            for i in range(3):  # Everything is put in the shape's frame: axes[i, j] is camera axis j along its axis i.
                half[i], origin[i], towards_light = half_sizes[geom, i], sink[geom] * (i == 2), 0.0
                axes[i] = 0
                for k in range(3):
                    origin[i] += rotation[3 * k + i] * (eye[k] - geom_xpos[env, geom, k])
                    towards_light += rotation[3 * k + i] * _LIGHT[k]
                    for j in range(3):
                        axes[i, j] += rotation[3 * k + i] * eye_axes[3 * k + j]
                # Of the two faces across an axis, only the one on the camera's side can be seen.
                shades[i] = _pack(rgba[geom], 0.7 + 0.3 * towards_light * np.sign(origin[i]))
            top, bottom, left, right = _bounds(axes, origin, half, pitch, rows, columns)
            for row in range(top, bottom):
                u, v = (left + 0.5 - columns / 2) * pitch, (rows / 2 - row - 0.5) * pitch
                first = (_along(axes[0], u, v), _along(axes[1], u, v), _along(axes[2], u, v))
                stride = (
                    np.float32(axes[0, 0] * pitch),
                    np.float32(axes[1, 0] * pitch),
                    np.float32(axes[2, 0] * pitch),
                )
                if is_cylinder[geom]:
                    _cast_cylinder(depth[row, left:right], colour[row, left:right], first, stride, origin, half, shades)
                else:
                    _cast_box(depth[row, left:right], colour[row, left:right], first, stride, origin, half, shades)
        _average(colour, images[frame])


type Vector = tuple[np.float32, np.float32, np.float32]


@_compile  # type: ignore[untyped-decorator]
def _pack(rgb: np.ndarray, brightness: float) -> np.uint32:
    """Ten bits a channel, so that four colours can be summed as plain integers."""
    red, green, blue = int(255 * rgb[0] * brightness), int(255 * rgb[1] * brightness), int(255 * rgb[2] * brightness)
    return np.uint32(red | green << 10 | blue << 20)


@_compile  # type: ignore[untyped-decorator]
def _along(axis: np.ndarray, u: float, v: float) -> np.float32:
    """One component of the ray through image point (u, v). A MuJoCo camera looks down its own -z."""
    return np.float32(axis[0] * u + axis[1] * v - axis[2])


@_compile  # type: ignore[untyped-decorator]
def _bounds(
    axes: np.ndarray, origin: np.ndarray, half: np.ndarray, pitch: float, rows: int, columns: int
) -> tuple[int, int, int, int]:
    """Top, bottom, left and right of the rays that can hit the shape's bounding box."""
    top, bottom, left, right = float(rows), 0.0, float(columns), 0.0
    outside_all, behind_any = 0b11111, False
    for corner in range(8):
        x = y = ahead = 0.0
        for i in range(3):
            offset = half[i] * (2 * (corner >> i & 1) - 1) - origin[i]
            x, y, ahead = x + axes[i, 0] * offset / pitch, y + axes[i, 1] * offset / pitch, ahead - axes[i, 2] * offset
        wide, high = ahead * columns / 2, ahead * rows / 2
        outside_all &= (ahead < _NEAR) | (x < -wide) << 1 | (x > wide) << 2 | (y < -high) << 3 | (y > high) << 4
        if ahead < _NEAR:
            behind_any = True
        else:
            column, row = columns / 2 + x / ahead, rows / 2 - y / ahead
            top, bottom, left, right = min(top, row), max(bottom, row), min(left, column), max(right, column)
    if outside_all:
        return 0, 0, 0, 0
    if behind_any:  # Its projection has no bounds.
        return 0, rows, 0, columns
    # Whole vectors of 16 rays are cheaper than a ragged end.
    first, last = int(max(left, 0)) & ~15, min((int(right) | 15) + 1, columns)
    return int(max(top, 0)), min(int(bottom) + 1, rows), first, last


@_compile  # type: ignore[untyped-decorator]
def _slab(direction: np.float32, origin: np.float32, half: np.float32) -> tuple[np.float32, np.float32]:
    """Distances at which a ray enters and leaves the space between two parallel faces."""
    inverse = np.float32(1) / direction
    a, b = (-half - origin) * inverse, (half - origin) * inverse
    return (a if a < b else b), (b if a < b else a)


@_compile  # type: ignore[untyped-decorator]
def _cast_box(
    depth: np.ndarray,
    colour: np.ndarray,
    first: Vector,
    stride: Vector,
    origin: np.ndarray,
    half: np.ndarray,
    shades: np.ndarray,
) -> None:
    (ox, oy, oz), (hx, hy, hz), (shade_x, shade_y, shade_z) = origin, half, shades
    for ray in range(len(depth)):
        k = np.float32(np.int32(ray))
        near_x, far_x = _slab(first[0] + k * stride[0], ox, hx)
        near_y, far_y = _slab(first[1] + k * stride[1], oy, hy)
        near_z, far_z = _slab(first[2] + k * stride[2], oz, hz)
        near, shade = (near_x, shade_x) if near_x > near_y else (near_y, shade_y)
        near, shade = (near, shade) if near > near_z else (near_z, shade_z)
        hit = (near > 0) & (near < depth[ray]) & (near <= far_x) & (near <= far_y) & (near <= far_z)
        depth[ray], colour[ray] = (near, shade) if hit else (depth[ray], colour[ray])


@_compile  # type: ignore[untyped-decorator]
def _cast_cylinder(
    depth: np.ndarray,
    colour: np.ndarray,
    first: Vector,
    stride: Vector,
    origin: np.ndarray,
    half: np.ndarray,
    shades: np.ndarray,
) -> None:
    (ox, oy, oz), (radius, _, hz), (shade_side, _, shade_cap) = origin, half, shades
    for ray in range(len(depth)):
        k = np.float32(np.int32(ray))
        dx, dy = first[0] + k * stride[0], first[1] + k * stride[1]
        a, b = dx * dx + dy * dy, ox * dx + oy * dy
        discriminant = b * b - a * (ox * ox + oy * oy - radius * radius)
        root = np.sqrt(abs(discriminant))
        near_side, far_side = (-b - root) / a, (root - b) / a
        near_cap, far_cap = _slab(first[2] + k * stride[2], oz, hz)
        near, shade = (near_side, shade_side) if near_side > near_cap else (near_cap, shade_cap)
        hit = (discriminant > 0) & (near > 0) & (near < depth[ray]) & (near <= far_side) & (near <= far_cap)
        depth[ray], colour[ray] = (near, shade) if hit else (depth[ray], colour[ray])


@_compile  # type: ignore[untyped-decorator]
def _average(colour: np.ndarray, image: Pixels) -> None:
    for row in range(image.shape[0]):
        upper, lower, out = colour[2 * row], colour[2 * row + 1], image[row].reshape(-1)
        for column in range(image.shape[1]):
            total = upper[2 * column] + upper[2 * column + 1] + lower[2 * column] + lower[2 * column + 1]
            out[3 * column], out[3 * column + 1], out[3 * column + 2] = total >> 2, total >> 12, total >> 22
