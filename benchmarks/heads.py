"""Every head on the same data, encoder and number of samples; and parallel against token decoding on one backbone.

python benchmarks/heads.py table [--steps 3000]
python benchmarks/heads.py decoding
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from learning import run, summary

TASK, DEMONSTRATIONS, STARTS = "so101-pick-place", 100, 200
HEADS = [
    ("flow", "mlp"),
    ("flow", "transformer"),
    ("diffusion", "mlp"),
    ("beso", "mlp"),
    ("parallel", "mlp"),
    ("tokens", "transformer"),
    ("tokens", "transformer", "--grid", "adaptive"),
    ("discrete-diffusion", "transformer", "--noise-draws", 1),
]


def latency_ms(path: Path, budget: float) -> float:
    """Of one chunk from the run itself, in torch."""
    import robopolicy
    from robopolicy.export.tuning import seconds_for
    from robopolicy.policy.saving import load_samples

    policy = robopolicy.load(path)
    seen = load_samples(path, policy.spec)[:1]
    return 1000 * seconds_for(lambda: policy.sample(seen), budget)


def table(folder: Path, steps: int) -> Iterator[dict]:
    run("collect", TASK, "--out", folder / "data", "--episodes", DEMONSTRATIONS)
    for number, (head, body, *more) in enumerate(HEADS):
        out, flags = folder / str(number), ["--head", head, "--body", body, "--horizon", 8, "--steps", steps, *more]
        trained, _, peak = run("train", "flow", "--data", folder / "data", "--out", out, *flags)
        (result,) = summary(run("eval", out, "--task", TASK, "--episodes", STARTS)[0])
        size = (out / "policy.safetensors").stat().st_size
        measured = {"seconds": trained["seconds"], "peak_mb": peak, "latency_ms": latency_ms(out, 1), "bytes": size}
        yield {"head": head, "body": body, "flags": more, **result, **measured}


def decoding(folder: Path, steps: int) -> Iterator[dict]:
    """SmolVLM2-256M decodes the same chunk of 16 x 6 values either way. Training would not change the time."""
    run("collect", TASK, "--out", folder / "data", "--episodes", 1)
    shared = [
        "--horizon",
        16,
        "--execute",
        8,
        "--image-size",
        64,
        "--steps",
        1,
        "--batch-size",
        1,
        "--tuning",
        "frozen",
    ]
    for recipe in ("openvla", "openvla-oft"):
        run("train", recipe, "--data", folder / "data", "--out", folder / recipe, *shared)
        yield {"recipe": recipe, "latency_ms": latency_ms(folder / recipe, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["table", "decoding"])
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for row in (table if arguments.job == "table" else decoding)(Path(scratch), arguments.steps):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
