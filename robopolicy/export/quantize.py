"""Static int8 quantization of chosen layers of a graph, calibrated on real inputs."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import onnx

from robopolicy.engines import Tensors

_LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_GLUE_TYPES = ("Add", "MaxPool", "Relu")  # between convolutions, where leaving int8 would cost more than they do


class Quantizer:
    """A layer goes by the name of its weight, since a sampler's steps use the same layer several times."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path).graph
        sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
        self._path, self._inputs = path, [port.name for port in graph.input]
        self._nodes = [(node.name, node.op_type, list(node.input), node.output[0]) for node in graph.node]
        weights = (inputs[1] for _, kind, inputs, _ in self._nodes if kind in _LAYER_TYPES)
        self.layers = {name: sizes[name] for name in weights if name in sizes}  # their sizes, in order of use

    def write(self, layers: Collection[str], samples: Sequence[Tensors], target: Path) -> None:
        """The first call must be for all layers: it measures the ranges on `samples`, and later calls reuse them."""
        from onnxruntime import quantization

        logging.disable(logging.WARNING)  # The quantizer advises through the root logger, on every call.
        try:
            quantization.quantize_static(
                self._path,
                target,
                _Samples({name: sample[name] for name in self._inputs} for sample in samples),
                op_types_to_quantize=[*_LAYER_TYPES, *_GLUE_TYPES],
                nodes_to_quantize=list(self._with_glue(layers)),
                per_channel=True,
                reduce_range=True,  # 7-bit weights: x86 CPUs without VNNI saturate while summing 8-bit ones.
                activation_type=quantization.QuantType.QUInt8,
                # These have int8 kernels that give fp32 results, which spares the actions one rounding.
                extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
                calibration_cache_path=self._path.with_suffix(".ranges"),
            )
        finally:
            logging.disable(logging.NOTSET)

    def _with_glue(self, layers: Collection[str]) -> Iterator[str]:
        """The nodes of `layers`, and those that only join the results of their convolutions."""
        in_int8: set[str] = set()
        for name, kind, inputs, output in self._nodes:
            if (kind in _LAYER_TYPES and inputs[1] in layers) or (kind in _GLUE_TYPES and in_int8.issuperset(inputs)):
                yield name
                if kind not in ("Gemm", "MatMul"):
                    in_int8.add(output)


class _Samples:
    """onnxruntime's `CalibrationDataReader`."""

    def __init__(self, samples: Iterator[Tensors]) -> None:
        self._samples = samples

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)
