"""Everything that the next step of training depends on, as one set of tensors, so that its parts can never disagree."""

from typing import Any

import torch
from torch import Tensor, nn

from robopolicy.policy.stages import Tensors, with_prefix


def learned(model: nn.Module, policy: nn.Module) -> Tensors:
    """The state of `model`, less the frozen weights of its `policy`, which may be gigabytes and are built again."""
    frozen = {id(weight) for weight in policy.parameters() if not weight.requires_grad}
    return {name: value.detach() for name, value in model.state_dict(keep_vars=True).items() if id(value) not in frozen}


def snapshot(state: Tensors, optimizer: torch.optim.Optimizer, loop_state: Tensors) -> Tensors:
    """Where weights are sharded, every process must call this."""
    tensors = {f"model.{name}": value for name, value in state.items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
    tensors |= {f"loop.{name}": value for name, value in loop_state.items()}
    tensors["random.cpu"] = torch.get_rng_state()
    if torch.cuda.is_available():
        tensors["random.cuda"] = torch.cuda.get_rng_state()
    return {name: whole(value) for name, value in tensors.items()}


def restore(tensors: Tensors, model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensors:
    """Go back to a snapshot, if `tensors` hold one, and return the loop's own state."""
    if not tensors:
        return {}
    present = model.state_dict()
    state = with_prefix(tensors, "model.")
    model.load_state_dict({name: like(value, present.get(name, value)) for name, value in state.items()}, strict=False)
    moments: dict[int, Tensors] = {}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for key, value in with_prefix(tensors, "optimizer.").items():
        index, name = key.split(".")
        moments.setdefault(int(index), {})[name] = like(value, weights[int(index)]) if value.ndim else value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    torch.set_rng_state(tensors["random.cpu"])
    if torch.cuda.is_available() and "random.cuda" in tensors:
        torch.cuda.set_rng_state(tensors["random.cuda"])
    return with_prefix(tensors, "loop.")


def whole(value: Any) -> Tensor:
    """Gathered from all processes, if it is sharded."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value  # type: ignore[no-any-return]


def like(value: Tensor, weight: Any) -> Tensor:
    """`value`, sharded and laid out as `weight` is: a fused optimizer pairs values by their place in memory."""
    if hasattr(weight, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value, weight.device_mesh, weight.placements)
    return torch.empty_like(weight).copy_(value)
