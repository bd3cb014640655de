"""Replay: a ring of the most recent rows of named tensors."""

import torch
from torch import Tensor


class Replay:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._added = capacity, 0
        self._columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, rows: dict[str, Tensor]) -> None:
        count = min(len(next(iter(rows.values()))), self._capacity)
        places = (self._added + torch.arange(count)) % self._capacity
        for name, values in rows.items():
            if name not in self._columns:  # Left empty, its pages cost no memory until they are filled.
                self._columns[name] = values.new_empty(self._capacity, *values.shape[1:])
            self._columns[name][places] = values[-count:]
        self._added += count

    def sample(self, count: int) -> dict[str, Tensor]:
        return self._take(torch.randint(len(self), (count,)))

    def contents(self) -> dict[str, Tensor]:
        """Every row, oldest first: adding them to an empty replay restores this one."""
        return self._take(torch.arange(self._added - len(self), self._added) % self._capacity)

    def _take(self, places: Tensor) -> dict[str, Tensor]:
        return {name: column.index_select(0, places.to(column.device)) for name, column in self._columns.items()}
