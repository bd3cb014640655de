"""The one exception for a user's mistake, and the checks that raise it most often."""

import difflib
import importlib
from collections.abc import Iterable, Mapping
from types import ModuleType


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix; the command line exits with 2."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def look_up[T](kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown_name(kind, name, table)
    return table[name]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package '{error.name}'. In the robopolicy checkout, run: pip install '.[{extra}]'"
        ) from error
