"""The processes that share one training run, as `accelerate launch` or `torchrun` starts them. Usually there is one."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from robopolicy.policy.compute import best_device
from robopolicy.progress import console


class Processes:
    def __init__(self) -> None:
        self.count, self.index, self.device, self.shards = 1, 0, best_device(), False
        self._launched = "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ
        if self._launched:
            from accelerate import PartialState

            state = PartialState(cpu=self.device.type == "cpu")
            self.count, self.index, self.device = state.num_processes, state.process_index, state.device
            self.shards = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and distributed.is_initialized()
            console.quiet = not self.is_main

    @property
    def is_main(self) -> bool:
        """Whether this is the one that reads and writes the run's folder."""
        return self.index == 0

    def spread(self, model: nn.Module, layers: Iterable[nn.Module]) -> nn.Module:
        """What to call in place of `model`, so that gradients are averaged. FSDP gathers one of `layers` at a time."""
        if self.shards:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self.device.type, (self.count,))
            for weight in model.parameters():
                weight.data = weight.data.contiguous()
            for part in (*layers, model):
                fully_shard(part, mesh=mesh)
        elif self.count > 1:
            return DistributedDataParallel(model, find_unused_parameters=True)
        return model

    def from_main[T](self, value: T) -> T:
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values


def without_averaging(model: nn.Module) -> AbstractContextManager[object]:
    """For a part of a batch that more follow: DDP need not average yet."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()
