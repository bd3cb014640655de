"""Argument types that several commands share."""

from pathlib import Path
from typing import Annotated

import tyro

from robopolicy.errors import UserError

PathArgument = Annotated[Path | str, tyro.conf.arg(metavar="PATH")]


def require_positive(**values: float | None) -> None:
    """Refuse a count or duration that is given but is not above zero, naming its flag."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise UserError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
