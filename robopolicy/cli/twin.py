"""`robopolicy twin fit` and `robopolicy twin camera`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import cv2
import msgspec
import numpy as np
import tyro
from rich.console import Group
from rich.table import Table

from robopolicy.arrays import Floats, Pixels
from robopolicy.calibration import ArmUnits
from robopolicy.cli.arguments import PathArgument, numbers
from robopolicy.contracts import all_ids
from robopolicy.errors import UserError, look_up
from robopolicy.files import atomic_path, require_unused, write_json
from robopolicy.progress import note, progress
from robopolicy_datasets.dataset import ACTION, STATE, Dataset, open_dataset
from robopolicy_sims import make_task
from robopolicy_sims.arm_task import ArmTask
from robopolicy_sims.scene import OUR_ARM
from robopolicy_sims.twin.camera import fit_camera
from robopolicy_sims.twin.file import CameraPose, Twin, read_twin
from robopolicy_sims.twin.servos import Arm, cut_windows, fit_servos

_WORST_MISS = 0.03  # of the image's height


class Fitted(msgspec.Struct):
    """Errors are root mean squares over held-out windows, in degrees, or in the gripper's 0 to 100."""

    path: str
    twin: Twin
    error_before: dict[str, float]
    error_after: dict[str, float]
    held_out_windows: int

    def __rich__(self) -> Group:
        table = Table("Joint", "Gain", "Damping", "Friction", "Offset", "Error before", "after", box=None)
        for joint, servo in self.twin.servos.items():
            values = (*msgspec.structs.astuple(servo), self.error_before[joint], self.error_after[joint])
            table.add_row(joint, *(f"{value:.3g}" for value in values))
        return Group(
            table,
            f"Latency: {1000 * self.twin.latency:.0f} ms. Errors are in degrees, on {self.held_out_windows} held-out "
            f"seconds.\nUse it as in: so101-pick-place,twin={self.path}",
        )


class Aimed(msgspec.Struct):
    path: str
    overlay: str
    camera: CameraPose
    worst_miss_pixels: float

    def __rich__(self) -> str:
        return (
            f"The field of view is {self.camera.fovy:.1f} degrees, and the worst point is missed by "
            f"{self.worst_miss_pixels:.1f} pixels.\nWrote {self.path}. Check it against {self.overlay}"
        )


def twin_fit(
    dataset: PathArgument,
    /,
    *,
    out: PathArgument = "twin.json",
    units: ArmUnits | None = None,
    arm: PathArgument = OUR_ARM,
    twin: PathArgument | None = None,
) -> Fitted:
    """Fit the simulated servos' gains, damping, friction, offsets and latency to recordings of your arm.

    Args:
        dataset: commands and readings, with the model's joint names. Free motion of every joint serves best.
        out: the twin's file, which must not exist yet.
        units: of the dataset, where it does not record them. Range is taken to span the model's limits.
        arm: an MJCF file; our SO-101 by default.
        twin: an earlier twin, whose cameras are kept.
    """
    require_unused(Path(out))
    cameras, data = read_twin(twin).cameras, open_dataset(Path(dataset))
    model = Arm(Path(arm), data.spec.fps)
    joints, episodes = _recordings(data, model, units)
    fitted_on, held_out = cut_windows(episodes, data.spec.fps)
    with progress("Fitting", 1.0) as advance:
        found = fit_servos(model, fitted_on, joints, data.spec.fps, advance)
    errors = np.sqrt(np.mean(model.errors([Twin(), found], held_out) ** 2, axis=(1, 2)))
    before, after = ({joint: float(row[model.names.index(joint)]) for joint in joints} for row in errors)
    if not sum(after.values()) < sum(before.values()):
        raise UserError(f"On held-out motion the model fits {dataset} best as it is, so no twin was written.")
    found.cameras = cameras
    write_json(Path(out), found)
    return Fitted(str(out), found, before, after, len(held_out.readings))


def twin_camera(
    image: PathArgument,
    /,
    *,
    point: Annotated[Sequence[str], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="COLUMN,ROW,X,Y,Z")] = (),
    out: PathArgument = "twin.json",
    camera: str = "front",
    task: str = "so101-pick-place",
    joints: str | None = None,
    fovy: float | None = None,
    twin: PathArgument | None = None,
) -> Aimed:
    """Fit a simulated camera to a real frame, and draw the simulated view over it, in a PNG beside --out.

    Args:
        image: a frame from the real camera.
        point: four or more: a pixel, and its place in metres from the arm's base, with x ahead, y left and z up.
        out: the twin's file, which must not exist yet.
        camera: which of the task's cameras this is.
        task: whose scene is drawn.
        joints: the arm's pose in the frame, with commas between. A camera on the arm needs it.
        fovy: the vertical field of view in degrees, if it is known.
        twin: an earlier twin, whose servos and other cameras are kept.
    """
    overlay = Path(out).with_name(f"{Path(out).stem}-{camera}.png")
    for path in (Path(out), overlay):
        require_unused(path)
    if fovy is not None and not 1 < fovy < 179:
        raise UserError(f"--fovy is in degrees, between 1 and 179, and not {fovy}.")
    found, frame = read_twin(twin), cv2.imread(str(image), cv2.IMREAD_COLOR_RGB) if Path(image).is_file() else None
    if frame is None:
        raise UserError(f"{image} is not an image that can be read.")
    marks = np.array([numbers("--point", text, ("column", "row", "x", "y", "z")) for text in point]).reshape(-1, 5)
    world = _posed(task, joints).world
    look_up("camera", camera, dict.fromkeys(world.camera_names()))
    carrier = int(world.model.camera(camera).bodyid[0])
    if carrier and joints is None:
        raise UserError(f"The camera '{camera}' moves with the arm, so it needs the arm's pose in --joints.")
    places = (marks[:, 2:] - world.batch.xpos[0, carrier]) @ world.batch.xmat[0, carrier].reshape(3, 3)
    found.cameras[camera], seen = fit_camera(marks[:, :2], places, (frame.shape[0], frame.shape[1]), fovy)
    misses = np.linalg.norm(seen - marks[:, :2], axis=1)
    if misses.max() > _WORST_MISS * len(frame):
        raise UserError(
            f"The fit misses --point {point[int(misses.argmax())]} by {misses.max():.0f} pixels. Check the points."
        )
    with atomic_path(Path(out)) as scratch, atomic_path(overlay) as picture:
        write_json(scratch, found)
        view = _posed(task, joints, twin=str(scratch)).world.render(
            camera, (frame.shape[0], frame.shape[1]), all_ids(1)
        )
        cv2.imwrite(str(picture), _overlaid(np.asarray(frame, np.uint8), view[0], marks[:, :2], seen)[..., ::-1])
    return Aimed(str(out), str(overlay), found.cameras[camera], float(misses.max()))


def _recordings(data: Dataset, arm: Arm, units: ArmUnits | None) -> tuple[list[str], list[tuple[Floats, Floats]]]:
    """The joints that were recorded, and each episode's readings and commands in the model's order and units."""
    spec = data.spec
    if spec.units and units and units != spec.units:
        raise UserError(f"The dataset records its units as {spec.units}, and --units says {units}.")
    if (units or spec.units) not in ("degrees", "range", "radians"):
        raise UserError("The dataset does not record an arm's units. Give --units degrees, range or radians.")
    state, action = ([f"{name.removesuffix('.pos')}.pos" for name in names] for names in (spec.state, spec.action))
    joints = [name for name in arm.names if name in state and name in action]
    if not joints or spec.action_mode == "relative":
        raise UserError(f"A twin needs readings and absolute commands for some of {', '.join(arm.names)}.")
    if missing := [name for name in arm.names if name not in joints]:
        note(f"The dataset lacks {', '.join(missing)}, which stays in the middle of its range and is not fitted.")
    columns, middle = [arm.names.index(joint) for joint in joints], arm.limits.mean(axis=0)
    conversions: dict[str | None, tuple[Any, Any]] = {
        "range": (np.ptp(arm.limits, axis=0) / 200, middle),
        "radians": (180 / np.pi, 0),
    }
    scale, zero = conversions.get(units or spec.units, (1, 0))
    scale, zero = np.where(arm.in_degrees, scale, 1)[columns], np.where(arm.in_degrees, zero, 0)[columns]

    def converted(values: Floats, names: list[str]) -> Floats:
        if not np.isfinite(values).all():
            raise UserError("The dataset holds values that are not finite. `robopolicy data check` shows where.")
        full = np.tile(middle.astype(float), (len(values), 1))
        full[:, columns] = values[:, [names.index(joint) for joint in joints]] * scale + zero
        return full

    return joints, [
        (converted(data.floats(entry, STATE), state), converted(data.floats(entry, ACTION), action))
        for entry in data.episodes
    ]


def _posed(task: str, joints: str | None, **settings: Any) -> ArmTask:
    simulation, one = make_task(task, 1, (), **settings), all_ids(1)
    if not isinstance(simulation, ArmTask):
        raise UserError(f"The task '{task}' has no arm of which to make a twin.")
    if joints is not None:
        simulation.reset(one, one, numbers("--joints", joints, simulation.spec.state)[None])
    return simulation


def _overlaid(real: Pixels, simulated: Pixels, marked: Floats, seen: Floats) -> Pixels:
    """Half of each, with a ring where a point was marked and a cross where the fitted camera sees it."""
    picture = real // 2 + simulated // 2
    for ring, cross in zip(marked.round().astype(int).tolist(), seen.round().astype(int).tolist(), strict=True):
        cv2.circle(picture, ring, 7, (0, 255, 255))
        cv2.drawMarker(picture, cross, (255, 0, 255), markerSize=9)
    return picture
