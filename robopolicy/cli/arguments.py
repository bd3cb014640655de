"""Argument types that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import tyro

from robopolicy.errors import UserError

PathArgument = Annotated[str | Path, tyro.conf.arg(metavar="PATH")]  # As a Path, ws://host would lose a slash.


def require_positive(**values: float | None) -> None:
    """Refuse a count or duration that is given but is not above zero, naming its flag."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
