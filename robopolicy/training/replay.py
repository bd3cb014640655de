"""Replay: a ring of the most recent rows of named tensors, and one that knows which rows make an episode."""

import torch
from torch import Tensor

from robopolicy.policy.stages import Tensors
from robopolicy.rl.transitions import Transitions

_MOST_BYTES = 2_000_000_000


class Replay:
    def __init__(self, capacity: int, most_bytes: int = _MOST_BYTES) -> None:
        self.capacity, self._most_bytes, self._added = capacity, most_bytes, 0
        self._columns: Tensors = {}

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, rows: Tensors) -> None:
        count = len(next(iter(rows.values())))
        if count and not self._columns:  # Left empty, the pages cost no memory until they are filled.
            self.capacity = min(
                self.capacity, max(1, self._most_bytes // sum(each[0].nbytes for each in rows.values()))
            )
            self._columns = {name: values.new_empty(self.capacity, *values.shape[1:]) for name, values in rows.items()}
        kept = min(count, self.capacity)
        places = (self._added + torch.arange(count - kept, count)) % self.capacity
        for name, column in self._columns.items():
            column[places] = rows[name][count - kept :]
        self._added += count

    def sample(self, count: int) -> Tensors:
        return self._take(torch.randint(len(self), (count,)))

    def contents(self) -> Tensors:
        """Every row, oldest first: adding them to an empty replay restores this one."""
        return self._take(torch.arange(self._added - len(self), self._added) % self.capacity)

    def _take(self, places: Tensor, later: Tensor | None = None) -> Tensors:
        """With what follows a transition taken from the `later` places."""
        return {
            name: column.index_select(0, (places if later is None or not _follows(name) else later).to(column.device))
            for name, column in self._columns.items()
        }


class Experience(Replay):
    """Transitions, drawn with the rewards of up to `n_step` in a row, and perhaps with their episode's `returns`.

    A row's `gap` is how many rows later its episode goes on, or 0. So a window never crosses into another episode.
    """

    def __init__(self, capacity: int, n_step: int = 1, returns: bool = False) -> None:
        super().__init__(capacity)
        self._n_step, self._returns = n_step, returns
        self._open: dict[int, list[int]] = {}  # the rows so far of each episode that has not ended

    def record(self, transitions: Transitions) -> None:
        rows, first = transitions.flat(), self._added
        episodes = rows.pop("episode")
        if self._n_step == 1 and not self._returns:
            self.add(rows)
            return
        self.add(rows | {"gap": torch.zeros_like(episodes), "returns": torch.zeros_like(transitions.reward)})
        links, finished = [], []
        for row, (episode, ended) in enumerate(zip(episodes.tolist(), transitions.ended.tolist(), strict=True), first):
            so_far = self._open.setdefault(episode, [])
            links += [(earlier, row - earlier) for earlier in so_far[-1:] if earlier >= self._added - self.capacity]
            so_far.append(row)
            if ended:
                finished.append(self._open.pop(episode))
        if links:
            earlier, gaps = episodes.new_tensor(links).T
            self._columns["gap"][earlier % self.capacity] = gaps
        for each in finished if self._returns else ():
            self._sum_returns([row % self.capacity for row in each if row >= self._added - self.capacity])

    def sample(self, count: int) -> Tensors:
        if self._n_step == 1:
            return super().sample(count)
        gap, reward, discount = (self._columns[name] for name in ("gap", "reward", "discount"))
        first = last = torch.randint(len(self), (count,), device=gap.device)
        total, so_far = reward[first], discount[first]
        for _ in range(self._n_step - 1):
            goes_on, last = gap[last] > 0, (last + gap[last]) % self.capacity
            total, so_far = (
                total + goes_on * so_far * reward[last],
                torch.where(goes_on, so_far * discount[last], so_far),
            )
        return self._take(first, last) | {"reward": total, "discount": so_far}

    def _sum_returns(self, places: list[int]) -> None:
        rewards, discounts = (self._columns[name][places].tolist() for name in ("reward", "discount"))
        for row in range(len(places) - 2, -1, -1):
            rewards[row] += discounts[row] * rewards[row + 1]
        self._columns["returns"][places] = self._columns["returns"].new_tensor(rewards)


def _follows(name: str) -> bool:
    return name == "ended" or name.startswith("next_memo.")
