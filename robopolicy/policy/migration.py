"""Reads the tensors of runs with format version 1. Each function is a hook that runs before a state dict is loaded."""

import re
from collections.abc import Callable

from torch import nn

from robopolicy.policy.stages import Tensors


def rename_policy_tensors(_: nn.Module, tensors: Tensors, prefix: str, *__: object) -> None:
    """A cloned policy had its cameras' encoders, and the layers of its head, one level higher."""
    moved = re.compile(r"^head\.(?=(condition|embed|blocks|out)\.)")
    _rename(tensors, prefix, lambda name: moved.sub("head.body.", re.sub(r"^encoders\.", "encoder.cameras.", name)))


def rename_trainee_tensors(_: nn.Module, tensors: Tensors, prefix: str, *__: object) -> None:
    """The checkpoint of an unfinished run held one policy, not a list of them."""
    _rename(tensors, prefix, lambda name: name if name.startswith("policies.") else f"policies.0.{name}")


def _rename(tensors: Tensors, prefix: str, new_name: Callable[[str], str]) -> None:
    for name in [name for name in tensors if name.startswith(prefix)]:
        tensors[prefix + new_name(name.removeprefix(prefix))] = tensors.pop(name)
