"""Traces each stage of a policy into an ONNX graph."""

import logging
import warnings
from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes.common import DeduplicateHashedInitializersPass
from torch import Tensor, nn

from robopolicy.engines import FED_BACK, Tensors, onnxruntime
from robopolicy.policy.stages import Stage, TorchPolicy


class _Traced(nn.Module):
    def __init__(self, policy: TorchPolicy, stage: Stage) -> None:
        super().__init__()
        self.policy, self._stage = policy, stage  # The exporter finds the weights through `policy`.

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._stage.function(*inputs)


def trace(policy: TorchPolicy, example: Tensors, folder: Path) -> list[tuple[Stage, Path]]:
    """Write a graph for each stage, with the shapes of `example`. This leaves the policy on the CPU."""
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    tensors = {name: torch.tensor(values) for name, values in example.items()}
    graphs = []
    for stage in policy.cpu().eval().stages():
        inputs, raw, path = (
            tuple(tensors[name] for name in stage.inputs),
            folder / "raw.onnx",
            folder / f"{stage.name}.onnx",
        )
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # They concern the exporter's own internals.
            results = stage.function(*inputs)
            _export(_Traced(policy, stage).eval(), inputs, stage, raw)
        names = (name.removeprefix(FED_BACK) for name in stage.outputs)
        tensors |= zip(names, results if isinstance(results, tuple) else [results], strict=True)
        _fold_constants(raw, path)
        raw.unlink()
        graphs.append((stage, path))
    return graphs


def _export(module: nn.Module, inputs: tuple[Tensor, ...], stage: Stage, path: Path) -> None:
    program = torch.onnx.export(module, inputs, input_names=stage.inputs, output_names=stage.outputs, verbose=False)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path, external_data=False)


def _fold_constants(source: Path, target: Path) -> None:
    """Also folds batch norms into convolutions, where they must be before quantizing. The result is standard ONNX."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    model = onnx_ir.load(target)
    if DeduplicateHashedInitializersPass()(model).modified:  # Folding copies a layer for each camera that shares it.
        onnx_ir.save(model, target)
