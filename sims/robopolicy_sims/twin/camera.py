"""Fits a camera's pose and field of view to points whose places are known. The lens is taken to have no distortion."""

import cv2
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.spatial.transform import Rotation

from robopolicy.arrays import Floats
from robopolicy.errors import UserError
from robopolicy.spec import ImageSize
from robopolicy_sims.twin.file import CameraPose

_FOVY_RANGE = (10, 130)  # degrees
_TO_MUJOCO = np.diag([1, -1, -1])  # OpenCV's camera looks along z with y down; MuJoCo's along -z with y up.


def fit_camera(pixels: Floats, places: Floats, size: ImageSize, fovy: float | None) -> tuple[CameraPose, Floats]:
    """From pixels (N, 2), as column and row, of places (N, 3): the pose in their frame, and where it sees them."""
    if len(places) < 4 or np.linalg.svd(places - places.mean(axis=0))[1][1] < 1e-3:
        raise UserError("A camera needs at least four --point, which must not lie along one line.")
    pixels, places = np.ascontiguousarray(pixels, float), np.ascontiguousarray(places, float)

    def solve(angle: float) -> tuple[Floats, Floats, Floats]:
        focal = size[0] / 2 / np.tan(np.radians(angle) / 2)
        lens = np.array([[focal, 0, (size[1] - 1) / 2], [0, focal, (size[0] - 1) / 2], [0, 0, 1]])
        try:
            _, turn, shift = cv2.solvePnP(places, pixels, lens, np.zeros(4), flags=cv2.SOLVEPNP_SQPNP)
            turn, shift = cv2.solvePnPRefineLM(places, pixels, lens, np.zeros(4), turn, shift)
        except cv2.error as error:
            raise UserError("No camera sees these places at these pixels. Check each --point.") from error
        return turn[:, 0], shift[:, 0], cv2.projectPoints(places, turn, shift, lens, np.zeros(4))[0][:, 0]  # type: ignore[return-value]

    def misfit(angle: float) -> float:
        return float(np.mean((solve(angle)[2] - pixels) ** 2))

    if fovy is None:
        rough = min(range(*_FOVY_RANGE, 5), key=misfit)
        fovy = float(minimize_scalar(misfit, bounds=(rough - 5, rough + 5)).x)
        if min(misfit(0.8 * fovy), misfit(1.2 * fovy)) < misfit(fovy) + 0.25:  # within half a pixel
            raise UserError(
                "These points fit many fields of view. Add one that is higher than the rest, or give --fovy."
            )
    turn, shift, seen = solve(fovy)
    axes = Rotation.from_rotvec(turn).as_matrix().T
    quaternion = Rotation.from_matrix(axes @ _TO_MUJOCO).as_quat(scalar_first=True)
    return CameraPose(tuple((-axes @ shift).tolist()), tuple(quaternion.tolist()), fovy, size[1] / size[0]), seen
