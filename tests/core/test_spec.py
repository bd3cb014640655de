import pytest
from msgspec.structs import replace

from robopolicy.errors import UserError
from robopolicy.spec import Spec, require_match

ARM = Spec(state=("pan", "lift"), action=("pan", "lift"), fps=30, units="degrees", cameras={"front": (64, 64)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": ("lift", "pan")}, r"state is \[pan, lift\] against \[lift, pan\]"),
        ({"action": ("pan",)}, "action has 2 values against 1"),
        ({"fps": 10}, "fps is 30 against 10"),
        ({"units": "radians"}, "units is degrees against radians"),
        ({"cameras": {"side": (64, 64)}}, "camera 'front' is missing"),
    ],
)
def test_each_difference_is_named(change, message):
    with pytest.raises(UserError, match=message):
        require_match(ARM, "policy", replace(ARM, **change), "robot")


def test_unrecorded_values_and_spare_cameras_match_but_simulator_state_must_be_there():
    offered = replace(ARM, state=("", ""), units=None, cameras={"wrist": (8, 8), "front": (480, 640)})
    require_match(ARM, "policy", offered, "robot")
    with pytest.raises(UserError, match="sim_state"):
        require_match(replace(ARM, sim_state=("cube",)), "policy", offered, "robot")
