"""A policy on disk: versioned JSON that describes its layers, and their weights as safetensors."""

from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.errors import UserError, look_up
from robopolicy.files import atomic_path, read_versioned, write_json
from robopolicy.policy.base import SteerablePolicy, Wrapper
from robopolicy.policy.cloned import ClonedConfig, ClonedPolicy
from robopolicy.policy.compute import best_device
from robopolicy.policy.wrappers import BestOfN, BestOfNConfig, Residual, ResidualConfig
from robopolicy.spec import Spec

SAMPLE_COUNT = 256
_VERSION = 1
_KINDS: dict[str, tuple[Any, type[msgspec.Struct]]] = {
    ClonedPolicy.kind: (ClonedPolicy, ClonedConfig),
    Residual.kind: (Residual, ResidualConfig),
    BestOfN.kind: (BestOfN, BestOfNConfig),
}


class _Layer(msgspec.Struct):
    kind: str
    config: dict[str, Any]
    arguments: dict[str, int]


class _Description(msgspec.Struct):
    format_version: int
    spec: Spec
    layers: list[_Layer]  # the cloned policy, then each wrapper around it


def save_policy(policy: SteerablePolicy, seen: Observation, folder: Path) -> None:
    """`seen` are observations that the policy has met. A few are kept, so that export can calibrate with no data."""
    images = {f"images.{camera}": seen.images[camera] for camera in policy.spec.cameras}
    samples = {
        name: torch.from_numpy(values[:SAMPLE_COUNT]) for name, values in {"state": seen.state, **images}.items()
    }
    save_tensors(samples, folder / "samples.safetensors")
    save_tensors(policy.state_dict(), folder / "policy.safetensors")
    # Written last: its presence marks a run as finished.
    write_json(folder / "policy.json", _Description(_VERSION, policy.spec, _layers(policy)))


def load_policy(folder: Path) -> SteerablePolicy:
    description = read_versioned(folder / "policy.json", _Description, _VERSION)
    weights = load_tensors(folder / "policy.safetensors")
    built: Any = description.spec
    try:
        for layer in description.layers:
            build, config = look_up("kind of policy", layer.kind, _KINDS)
            built = build(built, msgspec.convert(layer.config, config), **layer.arguments)
        built.load_state_dict(weights)
    except (msgspec.ValidationError, RuntimeError, TypeError) as error:
        raise UserError(f"The policy in {folder} is damaged: {' '.join(str(error).split())}") from error
    return built.to(best_device()).eval()  # type: ignore[no-any-return]


def load_samples(folder: Path, spec: Spec) -> Observation:
    samples = load_tensors(folder / "samples.safetensors")
    return Observation(
        samples["state"].numpy(), {camera: samples[f"images.{camera}"].numpy() for camera in spec.cameras}
    )


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with atomic_path(path) as scratch:
        copies = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        scratch.write_bytes(safetensors.torch.save(copies))


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _layers(policy: SteerablePolicy) -> list[_Layer]:
    inner = _layers(policy.base) if isinstance(policy, Wrapper) else []
    _, schema = _KINDS[policy.kind]
    # A recipe extends its policy's config with settings for training, which the policy does not need.
    config = {name: getattr(policy.config, name) for name in schema.__struct_fields__}
    return [*inner, _Layer(policy.kind, config, dict(policy.arguments))]
