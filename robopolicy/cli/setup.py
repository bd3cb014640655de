"""`robopolicy setup`."""

from typing import Literal

import msgspec

from robopolicy.progress import note
from robopolicy_sims.outside.suites import install


class Installed(msgspec.Struct):
    suite: str
    python: str

    def __rich__(self) -> str:
        return f"{self.suite} is ready, with its own Python at {self.python}"


def setup(suite: Literal["metaworld", "nexus", "libero"], /) -> Installed:
    """Install a suite of tasks that needs other versions of our libraries, in an environment of its own.

    Args:
        suite: its tasks are then named as in metaworld:pick-place-v3.
    """
    note(f"Setting up {suite} ...")
    return Installed(suite, str(install(suite)))
