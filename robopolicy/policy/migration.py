"""Reads runs with format versions 1 and 2. Most functions are hooks that run before a state dict is loaded."""

import re
from collections.abc import Callable

import torch
from torch import nn

from robopolicy.policy.stages import Tensors


def rename_policy_tensors(_: nn.Module, tensors: Tensors, prefix: str, *__: object) -> None:
    """A cloned policy had its cameras' encoders, and the layers of its head, one level higher."""
    moved = re.compile(r"^head\.(?=(condition|embed|blocks|out)\.)")
    _rename(tensors, prefix, lambda name: moved.sub("head.body.", re.sub(r"^encoders\.", "encoder.cameras.", name)))


def rename_trainee_tensors(_: nn.Module, tensors: Tensors, prefix: str, *__: object) -> None:
    """The checkpoint of an unfinished run held one policy, not a list of them."""
    _rename(tensors, prefix, lambda name: name if name.startswith("policies.") else f"policies.0.{name}")


def move_estimator(_: nn.Module, tensors: Tensors, prefix: str, *__: object) -> None:
    """A residual held the estimator that is now in a layer between it and its base."""
    if any(name.startswith(f"{prefix}estimator.") for name in tensors):
        _rename(tensors, prefix, lambda name: name if name.startswith("actor.") else f"base.{name}")


def stack_members(_: nn.Module, tensors: Tensors, prefix: str, *__: object) -> None:
    """An ensemble was one network, or a list of them."""
    found: dict[tuple[int, bool], list[tuple[int, str]]] = {}
    for name in tensors:
        if parts := re.fullmatch(re.escape(prefix) + r"(?:(\d+)\.)?(\d+)\.(weight|bias)", name):
            found.setdefault((int(parts[2]), parts[3] == "bias"), []).append((int(parts[1] or 0), name))
    for number, (_place, names) in enumerate(sorted(found.items())):
        tensors[f"{prefix}stacked.{number}"] = torch.stack([tensors.pop(name) for _, name in sorted(names)])


def upgrade_checkpoint(tensors: Tensors) -> Tensors:
    """In an unfinished `best-of-n`, the targets had another name, and each critic had its own moments."""
    members = {name.split(".")[2] for name in tensors if name.startswith("model.targets.")}
    if not members:
        return tensors
    moments = [name.split(".") for name in tensors if name.startswith("optimizer.")]
    each = len({index for _, index, _ in moments}) // len(members)
    upgraded = {re.sub(r"^model\.targets\.", "model.target.", name): value for name, value in tensors.items()}
    for _, index, kind in moments:
        if int(index) >= each:
            del upgraded[f"optimizer.{index}.{kind}"]
        elif kind != "step":
            places = range(int(index), each * len(members), each)
            upgraded[f"optimizer.{index}.{kind}"] = torch.stack([tensors[f"optimizer.{at}.{kind}"] for at in places])
    return upgraded


def _rename(tensors: Tensors, prefix: str, new_name: Callable[[str], str]) -> None:
    own = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    tensors |= {prefix + new_name(name): values for name, values in own.items()}
