"""Random numbers for training that are the same however a batch is split among processes and accumulation steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type Jitter = Callable[[Tensor], Tensor]
"""Adds noise while training, and otherwise nothing."""


class Draws(NamedTuple):
    """Everyone draws for the whole batch from the same state of the generator, and keeps their own `rows`."""

    batch_size: int
    rows: slice
    device: torch.device
    repeats: int = 1  # draws for each row: all rows' first, then all rows' second, and so on

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.repeats, self.batch_size, *shape, device=self.device)[:, self.rows].flatten(0, 1)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.repeats, self.batch_size, *shape, device=self.device)[:, self.rows].flatten(0, 1)

    def tiled(self, values: Tensor) -> Tensor:
        """`values` (B, ...) with a row for each draw."""
        return values.repeat(self.repeats, *[1] * (values.ndim - 1))

    def jitter(self, amount: float) -> Jitter:
        return lambda values: values + amount * self.once.normal(*values.shape[1:]) if amount else values

    @property
    def once(self) -> "Draws":
        return self._replace(repeats=1)
