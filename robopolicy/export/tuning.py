"""Chooses each graph's precision and engine by measurement: the fastest that keeps the actions within their limit."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from robopolicy.arrays import Floats
from robopolicy.bundle import Precision, actions_for, rows
from robopolicy.engines import Engine, Runner, Tensors, has_bf16, open_graph, run_graphs
from robopolicy.export.quantize import Quantizer
from robopolicy.policy.stages import Stage
from robopolicy.progress import note

_BLOCKS = 8  # of neighbouring layers, whose sensitivity is measured together
_WORTH_A_SECOND_ENGINE = 0.0005  # seconds; a smaller gain does not pay for OpenVINO's memory and start-up


@dataclass
class Choice:
    stage: Stage
    path: Path
    engine: Engine
    runner: Runner
    weights: int
    int8_weights: int = 0

    @property
    def precision(self) -> Precision:
        return "int8" if self.int8_weights else "bf16" if self.engine == "openvino-bf16" else "fp32"


def runners(choices: Sequence[Choice]) -> list[Runner]:
    return [choice.runner for choice in choices for _ in range(choice.stage.repeats)]


def seconds_for(call: Callable[[], object], budget: float = 0.5) -> float:
    """The median time of 3 to 50 calls, after one to warm up."""
    call()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < budget):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return median(times)


class Tuner:
    """`excess` is the error of the held-out actions (B, H, A) as a multiple of its limit, so that 1 still passes."""

    def __init__(
        self,
        graphs: list[tuple[Stage, Path]],
        calibration: Tensors,
        held_out: Tensors,
        excess: Callable[[Floats], float],
    ) -> None:
        self._quantizers = [Quantizer(path) for _, path in graphs]
        self.choices = [
            Choice(stage, path, "onnxruntime", open_graph(path, "onnxruntime"), sum(quantizer.layers.values()))
            for (stage, path), quantizer in zip(graphs, self._quantizers, strict=True)
        ]
        self._calibration, self._held_out, self._excess = calibration, held_out, excess

    def actions(self) -> Floats:
        return actions_for(runners(self.choices), self._held_out)

    def tune(self, precision: Precision | None, quantize: bool) -> None:
        """The largest graph goes first, and so may use most of the limit. None allows every precision."""
        for index in sorted(range(len(self.choices)), key=lambda index: -self.choices[index].weights):
            if self.choices[index].weights:
                note(f"Tuning the {self.choices[index].stage.name} ...")
                self.choices[index] = self._fastest(index, precision, quantize)

    def _fastest(self, index: int, precision: Precision | None, quantize: bool) -> Choice:
        plain, later = self.choices[index], runners(self.choices[index + 1 :])
        inputs = [run_graphs(runners(self.choices[:index]), row) for row in rows(self._held_out)]

        def excess(runner: Runner) -> float:
            chain = [runner] * plain.stage.repeats + later
            return self._excess(np.concatenate([run_graphs(chain, row)["actions"] for row in inputs]))

        def cost(option: tuple[Path, int, Engine]) -> float:
            runner = open_graph(option[0], option[2])
            return seconds_for(lambda: runner(inputs[0])) + _WORTH_A_SECOND_ENGINE * (option[2] != "onnxruntime")

        engines: list[Engine] = ["onnxruntime", "openvino"]
        bf16: list[Engine] = ["openvino-bf16"] if has_bf16() else []
        allowed = {None: engines + bf16, "int8": [], "bf16": bf16, "fp32": engines}
        options = [(plain.path, 0, engine) for engine in allowed[precision]]
        if quantize and precision in (None, "int8"):
            quantized = plain.path.with_suffix(".int8.onnx")
            if count := self._quantize(index, quantized, excess):
                options += [(quantized, count, engine) for engine in engines + bf16]
        for path, count, engine in sorted(options, key=cost):  # One is open at a time, since each may take gigabytes.
            if excess(runner := open_graph(path, engine)) <= 1:
                return Choice(plain.stage, path, engine, runner, plain.weights, count)
        return plain

    def _quantize(self, index: int, target: Path, excess: Callable[[Runner], float]) -> int:
        """Write the graph with as many weights in int8 as the limit allows, and return how many that is."""
        quantizer, samples = self._quantizers[index], []
        for row in rows(self._calibration):
            row = run_graphs(runners(self.choices[:index]), row)
            for _ in range(self.choices[index].stage.repeats - 1):  # Each step of a sampler sees other values.
                samples.append(row)
                row = row | self.choices[index].runner(row)
            samples.append(row)

        def excess_with(layers: list[str]) -> float:
            quantizer.write(layers, samples, target)
            return excess(open_graph(target, "onnxruntime"))

        def size(layers: list[str]) -> int:
            return sum(quantizer.layers[layer] for layer in layers)

        layers = list(quantizer.layers)
        if excess_with(layers) <= 1:
            return size(layers)
        # Independent errors add as squares, so each block is ranked by the square that it adds alone, for its size.
        floor = excess(self.choices[index].runner) ** 2
        blocks = [block.tolist() for block in np.array_split(np.array(layers), min(len(layers), _BLOCKS))]
        added = [(excess_with(block) ** 2 - floor, block) for block in blocks]
        blocks = [
            block for square, block in sorted(added, key=lambda pair: pair[0] / size(pair[1])) if floor + square <= 1
        ]
        while blocks and excess_with(layers := [layer for block in blocks for layer in block]) > 1:
            blocks.pop()
        return size(layers) if blocks else 0
