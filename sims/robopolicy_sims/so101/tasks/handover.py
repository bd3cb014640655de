"""Handover: two arms face each other. The left picks up a bar by one end, and the right takes it by the other."""

from typing import ClassVar

import mujoco
import numpy as np

from robopolicy.arrays import Bools, Floats, Ints
from robopolicy.contracts import Task
from robopolicy.seeds import uniform
from robopolicy_sims.arm_task import REST_SPEED, Facts, nearness
from robopolicy_sims.request import Request
from robopolicy_sims.scene import OVERVIEW, Thing
from robopolicy_sims.so101.expert import OPEN, Carrier, Expert, Intent, angle
from robopolicy_sims.so101.task import CUBE_HALF, SPOT, So101Task, as_pair, first_pose

# Metres.
_SPAN = 0.52  # between the bases
_GRIP = 0.04  # from the bar's middle to where each arm grips it
_MEETING = np.array([_SPAN / 2, 0, CUBE_HALF + 0.018])  # where the expert holds the bar's middle for the other arm
_AREA = np.array([[0.2, -0.06], [0.23, 0.06]])  # in each arm's frame: the left's for the bar, the right's for the spot
_WAITING = np.array([0.16, 0, 0.06])
_AIRBORNE, _TOLERANCE = 0.008, 0.015


class Handover(So101Task):
    """Success: the bar passed from hand to hand in the air, and rests within 15 mm of the spot with no arm on it."""

    instruction = "Hand the red bar over, and put it on the green spot."
    seconds = 16
    things: ClassVar = {"bar": Thing(size=(0.11, 0.025, 0.025), mass=0.02), "spot": SPOT}
    stands: ClassVar = {"left_": (0, 0, 0), "right_": (_SPAN, 0, np.pi)}

    def __init__(self, request: Request) -> None:
        self._stage = np.zeros(request.num_envs, int)  # 1 while both hold it in the air; 2 once the right alone has
        super().__init__(request)

    def adapt(self, scene: mujoco.MjSpec) -> None:
        for name, away, fovy in (("front", 0.26, 52), (OVERVIEW, 0.5, 45)):
            place = (_SPAN / 2, -away, 0.8 * away + 0.04)
            scene.worldbody.add_camera(name=name, pos=place, xyaxes=(1, 0, 0, 0, 0.62, 0.78), fovy=fovy)

    def arrange(self, ids: Ints, seeds: Ints) -> Floats:
        draws = uniform(seeds, 11)
        bar, spot = (_AREA[0] + draws[:, 6:10].reshape(-1, 2, 2) * (_AREA[1] - _AREA[0])).swapaxes(0, 1)
        self.world.put(ids, "bar", bar, 0.6 * (draws[:, 10] - 0.5))
        self.world.put(ids, "spot", [_SPAN, 0] - spot)
        self._stage[ids] = 0
        return np.hstack([first_pose(draws[:, :3]), first_pose(draws[:, 3:6])])

    def judge(self, ids: Ints) -> tuple[Bools, Floats]:
        (bar, spot), touches = self.world.places(ids).swapaxes(0, 1), self.world.touches[ids, 0]
        lowest = bar[:, 2] - CUBE_HALF - 0.055 * np.abs(self.world.axes(ids)[:, 0, 2, 0])
        airborne, stage = lowest > _AIRBORNE, self._stage[ids]
        shared, taken = touches[:, 2:].all(axis=1), touches[:, 4:].all(axis=1) & ~touches[:, 0]
        self._stage[ids] = stage = np.where(stage == 2, 2, airborne * np.where(stage == 1, 1 + taken, shared))
        off_spot = np.linalg.norm((spot - bar)[:, :2], axis=1)
        left_alone = ~touches[:, :2].any(axis=1) & (self.world.speed[ids, 0] < REST_SPEED)
        done = (stage == 2) & (off_spot <= _TOLERANCE) & (np.abs(bar[:, 2] - CUBE_HALF) < 0.001) & left_alone
        on_the_way = np.where(stage == 2, off_spot, np.linalg.norm(bar - _MEETING, axis=1))
        return done, 0.25 * stage + 0.2 * nearness(on_the_way) + 0.2 * (airborne | (stage == 2))

    def facts(self, ids: Ints) -> Facts:
        """Each arm's are in its own frame, and are about its own end of the bar."""
        (bar, spot), along = self.world.places(ids).swapaxes(0, 1), self.world.axes(ids)[:, 0, :, 0]
        known: Facts = {"stage": self._stage[ids].astype(float), "cube_height": bar[:, 2] - CUBE_HALF}
        for arm, (prefix, sign) in enumerate(zip(self.stands, (1, -1), strict=True)):
            flip, tool = np.array([sign, sign, 1]), self.tools[arm][ids]
            direction = along[:, :2] @ [1, 1j]
            known |= {
                f"{prefix}tool": (tool - [arm * _SPAN, 0, 0]) * flip,
                f"{prefix}cube_from_tool": (bar - sign * _GRIP * along - tool) * flip,
                f"{prefix}spot_from_cube": (((spot if arm else _MEETING) - bar) * flip)[:, :2],
                f"{prefix}side_turn": as_pair(1j * direction * np.exp(-1j * self.heading(ids, arm))),
                f"{prefix}jaw_touches": self.world.touches[ids, 0, 2 + 2 * arm : 4 + 2 * arm],
            }
        return known | {"bar_turn": np.arctan2(along[:, 1], along[:, 0])}


class _Hand(Carrier):
    def jaw_turn(self, known: Facts, heading: Floats) -> Floats:
        return angle(known["side_turn"])

    def waiting(self, known: Facts, intent: Intent, waits: Bools) -> Intent:
        """Out of the other's way. From the bar, it rises before it draws back."""
        back = _WAITING - known["tool"]
        back[:, :2] *= np.clip((-known["cube_from_tool"][:, 2:] - 0.02) / 0.005, 0, 1)
        return intent._replace(
            move=np.where(waits[:, None], back, intent.move),
            gripper=np.where(waits, OPEN, intent.gripper),
            holding=intent.holding & ~waits,
        )


class _Giver(_Hand):
    def carry(self, known: Facts) -> tuple[Floats, Floats]:
        height = known["cube_height"]
        share = np.clip(height / 0.01, 0.3, 1)
        move = np.hstack([known["spot_from_cube"] * share, _MEETING[2] - CUBE_HALF - height])
        return move, -known["bar_turn"][:, 0]

    def delivered(self, known: Facts) -> Bools:
        return known["stage"][:, 0] > 0

    def intend(self, known: Facts, heading: Floats, gripper: Floats) -> Intent:
        intent = super().intend(known, heading, gripper)
        intent = intent._replace(tremor=np.where(intent.holding, 0.0005, intent.tremor))
        return self.waiting(known, intent, (known["stage"][:, 0] == 2) & (gripper > 0.75 * OPEN))


class _Taker(_Hand):
    def carry(self, known: Facts) -> tuple[Floats, Floats]:
        move, turn = super().carry(known | {"was_lifted": known["stage"]})
        is_free = (known["stage"] == 2) & (known["left_cube_from_tool"][:, 2:] < -0.015)
        return np.where(is_free | (known["cube_height"] < 0.01), move * [1, 1, 0.5], 0), turn

    def delivered(self, known: Facts) -> Bools:
        return super().delivered(known | {"was_lifted": known["stage"] == 2})

    def intend(self, known: Facts, heading: Floats, gripper: Floats) -> Intent:
        offered = (np.linalg.norm(known["left_spot_from_cube"], axis=1) < 0.02) & (known["cube_height"][:, 0] > 0.01)
        return self.waiting(known, super().intend(known, heading, gripper), ~offered & (known["stage"][:, 0] == 0))


class HandoverExpert(_Giver):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._hands: dict[str, Expert] = {"left_": _Giver(task), "right_": _Taker(task)}

    def act(self, known: Facts, joints: Floats, pace: Floats, drift: Floats) -> Floats:
        actions = []
        for arm, (prefix, hand) in enumerate(self._hands.items()):
            own, columns = (
                {name.removeprefix(prefix): values for name, values in known.items()},
                slice(6 * arm, 6 * arm + 6),
            )
            if "goal_offset" in own:
                own["goal_offset"] = own["goal_offset"][:, columns]
            actions.append(hand.act(known | own, joints[:, columns], pace, np.roll(drift, arm, axis=1)))
        return np.hstack(actions)
