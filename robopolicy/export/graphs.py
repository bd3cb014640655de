"""Traces each stage of a policy into an ONNX graph."""

import logging
import warnings
from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes.common import DeduplicateHashedInitializersPass
from torch import Tensor, nn

from robopolicy.engines import FED_BACK, Tensors, onnxruntime
from robopolicy.errors import UserError
from robopolicy.policy.stages import Stage, TorchPolicy

_LARGEST_GRAPH = 2**31 - 2**24  # bytes of weights; protobuf holds 2 GiB


class _Traced(nn.Module):
    def __init__(self, policy: TorchPolicy, stage: Stage, names: list[str]) -> None:
        super().__init__()
        self.policy, self._stage, self._names = policy, stage, names  # The exporter finds the weights through `policy`.

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._stage.function(dict(zip(self._names, inputs, strict=True))).values())


def trace(policy: TorchPolicy, example: Tensors, folder: Path) -> list[tuple[Stage, Path]]:
    """Write a graph for each stage, with the shapes of `example`. This leaves the policy on the CPU."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    tensors = {name: torch.tensor(values) for name, values in example.items()}
    graphs: list[tuple[Stage, Path]] = []
    for stage in policy.cpu().eval().stages():
        if (folder / f"{stage.name}.onnx").exists():  # as when a refined policy was refined again
            stage = stage._replace(name=f"{stage.name}{len(graphs)}")
        raw, path = folder / "raw.onnx", folder / f"{stage.name}.onnx"
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # They concern the exporter's own internals.
            results = stage.function(tensors)
            outputs = [FED_BACK * (name in tensors) + name for name in results]
            _export(_Traced(policy, stage, list(tensors)).eval(), tensors, outputs, raw)
        tensors |= {name: values.clone() for name, values in results.items()}
        _fold_constants(raw, path, stage.large)
        raw.unlink()
        graphs.append((stage, path))
    return graphs


def _export(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str], path: Path) -> None:
    program = torch.onnx.export(module, (*inputs.values(),), input_names=[*inputs], output_names=outputs, verbose=False)
    assert program is not None
    graph = program.model.graph
    if sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value) > _LARGEST_GRAPH:
        raise UserError(
            "A part of this policy is over 2 GB, which a bundle cannot hold. `serve` and `deploy` take the run."
        )
    for port in [port for port in graph.inputs if not port.uses() and not port.is_graph_output()]:
        graph.inputs.remove(port)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path, external_data=False)


def _fold_constants(source: Path, target: Path, large: bool) -> None:
    """Also folds batch norms into convolutions, where they must be before quantizing. The result is standard ONNX."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.disable_prepacking", "1")
    kept_apart = ["MatMulAddFusion"] * large  # Only a plain product can be quantized by blocks.
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], disabled_optimizers=kept_apart)
    model = onnx_ir.load(target)
    if DeduplicateHashedInitializersPass()(model).modified:  # Folding copies a layer for each camera that shares it.
        onnx_ir.save(model, target)
