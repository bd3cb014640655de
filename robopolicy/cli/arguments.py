"""Argument types that several commands share."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import tyro

from robopolicy.arrays import Floats
from robopolicy.errors import UserError

PathArgument = Annotated[str | Path, tyro.conf.arg(metavar="PATH")]  # As a Path, ws://host would lose a slash.


def require_positive(**values: float | None) -> None:
    """Refuse a count or duration that is given but is not above zero, naming its flag."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} must be above 0, not {value}.")


def numbers(flag: str, text: str, names: Sequence[str]) -> Floats:
    """One for each name."""
    with contextlib.suppress(ValueError):
        values = np.array(text.strip("[]() ").replace(",", " ").split(), np.float64)
        if values.shape == (len(names),) and np.isfinite(values).all():
            return values
    raise UserError(f"{flag} takes {len(names)} numbers with commas between, for {', '.join(names)}.")
