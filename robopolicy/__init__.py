"""Clone a robot policy, refine it with RL, prove the gain and run it.

`load` and one function a command are imported on first use, so importing this package costs nothing.
"""

from pkgutil import resolve_name
from typing import Any

from robopolicy.cli.commands import COMMANDS

_FUNCTIONS = {"load": "robopolicy.cli.policies:load"} | {
    command.function.partition(":")[2]: command.function for command in COMMANDS.values()
}
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module 'robopolicy' has no attribute {name!r}")
    return resolve_name(_FUNCTIONS[name])
