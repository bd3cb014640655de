"""int8 quantization of chosen layers of a graph."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx

from robopolicy.engines import Tensors

_LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_GLUE_TYPES = ("Add", "MaxPool", "Relu")  # between convolutions, where leaving int8 would cost more than they do
_BLOCK = 32  # values that share a scale
_INT8_INPUTS = 4  # onnxruntime's "accuracy level" for that


class Quantizer:
    """A layer goes by the name of its weight, since a sampler's steps use the same layer several times.

    It is static: each layer's inputs get one fixed range, from real observations.
    """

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

        with _quietly():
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

    def _with_glue(self, layers: Collection[str]) -> Iterator[str]:
        """The nodes of `layers`, and those that only join the results of their convolutions."""
        in_int8: set[str] = set()
        for name, kind, inputs, output in self._nodes:
            if (kind in _LAYER_TYPES and inputs[1] in layers) or (kind in _GLUE_TYPES and in_int8.issuperset(inputs)):
                yield name
                if kind not in ("Gemm", "MatMul"):
                    in_int8.add(output)


class BlockQuantizer(Quantizer):
    """For a pretrained transformer, where a few channels are a thousand times the rest and would use up a fixed range.

    Each block of a matrix has its own scale, and so has each block of its input, as it comes. Only onnxruntime runs it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._products = {name: inputs[1] for name, kind, inputs, _ in self._nodes if kind == "MatMul"}
        self.layers = {name: size for name, size in self.layers.items() if name in self._products.values()}

    def write(self, layers: Collection[str], samples: Sequence[Tensors], target: Path) -> None:
        from onnxruntime.quantization import matmul_nbits_quantizer as blocks

        spared = [name for name, weight in self._products.items() if weight not in layers]
        with _quietly():
            settings = blocks.DefaultWeightOnlyQuantConfig(
                _BLOCK, is_symmetric=True, accuracy_level=_INT8_INPUTS, bits=8
            )
            quantizer = blocks.MatMulNBitsQuantizer(
                onnx.load(self._path), nodes_to_exclude=spared, algo_config=settings
            )
            quantizer.process()
        onnx.save(quantizer.model.model, target)


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantizers advise through the root logger, on every call."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class _Samples:
    """onnxruntime's `CalibrationDataReader`."""

    def __init__(self, samples: Iterator[Tensors]) -> None:
        self._samples = samples

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)
