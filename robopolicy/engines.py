"""Runs ONNX graphs on the CPU, with onnxruntime or OpenVINO. Both would report usage to their makers; neither may."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as onnxruntime  # Other modules take it from here, so that the line above comes first.

Engine = Literal["onnxruntime", "openvino", "openvino-bf16"]
type Tensors = dict[str, np.ndarray]
type Runner = Callable[[Tensors], Tensors]
"""Takes the inputs that it needs by name, and gives its outputs."""

FED_BACK = "next."
"""An output named `next.x` replaces `x`, which lets a graph be repeated."""


def open_graph(path: Path, engine: Engine) -> Runner:
    if engine == "onnxruntime":
        options = onnxruntime.SessionOptions()
        # Between calls, spinning threads would take the cores from the control loop and the simulator.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs, outputs = ([port.name for port in ports] for ports in (session.get_inputs(), session.get_outputs()))
        return _by_name(lambda feed: session.run(outputs, feed), inputs, outputs)

    precision = "bf16" if engine == "openvino-bf16" and has_bf16() else "f32"
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    model = _openvino().compile_model(path, "CPU", settings | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"})
    inputs, outputs = (
        [port.get_node().friendly_name.partition("/")[0] for port in ports] for ports in (model.inputs, model.outputs)
    )

    def infer(feed: Tensors) -> Any:
        # numpy has two types that are both int64, and OpenVINO refuses the one that onnxruntime gives.
        return model({name: values.view(values.dtype.name) for name, values in feed.items()}).to_tuple()

    return _by_name(infer, inputs, outputs)


def run_graphs(runners: Iterable[Runner], tensors: Tensors) -> Tensors:
    """`tensors`, together with the outputs of each runner in turn."""
    for runner in runners:
        tensors = tensors | runner(tensors)
    return tensors


def has_bf16() -> bool:
    return "BF16" in _openvino().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _by_name(infer: Callable[[Tensors], Iterable[np.ndarray]], inputs: list[str], outputs: list[str]) -> Runner:
    names = [name.removeprefix(FED_BACK) for name in outputs]
    return lambda tensors: dict(zip(names, infer({name: tensors[name] for name in inputs}), strict=True))


@cache
def _openvino() -> Any:
    # Importing its converter, which we do not use, is what sends telemetry. OpenVINO carries on without it.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    return openvino.Core()
