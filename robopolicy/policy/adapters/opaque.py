"""A bundle or a server as a base for refinement. It can be asked for samples, and for nothing else."""

import os
import shutil
import zlib
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import torch

from robopolicy.bundle import MANIFEST, Bundle
from robopolicy.contracts import Observation, Policy
from robopolicy.errors import UserError
from robopolicy.files import atomic_path
from robopolicy.policy.adapters.remote import RemotePolicy
from robopolicy.policy.base import CONTEXT, SteerablePolicy
from robopolicy.policy.normalizer import Normalizer
from robopolicy.policy.stages import Stage, Tensors, camera_frames
from robopolicy.spec import Spec, require_match
from robopolicy.words import as_bytes, from_bytes

_FOLDER = "bundle"  # inside a run, with a copy of the bundle
_SERVER_VARIABLE = "ROBOPOLICY_SERVER"
_SAMPLES = f"{CONTEXT}samples"


class OpaqueConfig(msgspec.Struct, frozen=True, kw_only=True):
    candidates: int
    address: str = ""  # of a server
    instruction: str = ""  # for one that does not describe itself


class Opaque(SteerablePolicy):
    """It draws all its candidates as it encodes. Zero noise decodes to the first, and any other to its row's own."""

    kind = "opaque"
    config: OpaqueConfig

    def __init__(self, policy: Policy, config: OpaqueConfig) -> None:
        super().__init__()
        self.config, self._policy, self.spec, self.timing = config, policy, policy.spec, policy.timing
        self.words = None if self.spec.instructions is None else as_bytes
        self.noise_shape, self.temperature = (1,), 0.0
        self.normalizer = Normalizer(self.spec, self.timing, ())
        self.feature_size = self.normalizer.state_size
        self.meaning = slice(self.feature_size, self.feature_size)

    @classmethod
    def read(cls, spec: Spec, config: OpaqueConfig, folder: Path) -> Self:
        if not config.address:
            return cls(Bundle(folder / _FOLDER), config)
        # A run may come from anyone, so it is not for it to say where images and a key are sent.
        if not (address := os.environ.get(_SERVER_VARIABLE)):
            raise UserError(
                f"{folder} ranks the samples of a server, which was at {config.address!r}. Set {_SERVER_VARIABLE} to "
                "the address that it is to ask."
            )
        remote = RemotePolicy(address, spec, config.instruction)
        require_match(spec, str(folder), remote.spec, address)
        return cls(remote, config)

    def write_files(self, folder: Path) -> None:
        if isinstance(self._policy, Bundle):
            shutil.rmtree(folder / _FOLDER, ignore_errors=True)  # from a run that was killed as it finished
            with atomic_path(folder / _FOLDER) as scratch:
                scratch.mkdir()
                for name in (MANIFEST, *self._policy.manifest.sha256):
                    shutil.copyfile(self._policy.folder / Path(name).name, scratch / Path(name).name)

    def require_exportable(self) -> None:
        raise UserError(
            "This run's base is a bundle or a server, so it cannot be exported. `deploy` takes it as it is."
        )

    def encode(self, tensors: Tensors) -> Tensors:
        state = tensors["state"].cpu().numpy()
        frames = zip(self.spec.cameras, camera_frames(tensors), strict=True)
        keys = np.array([zlib.crc32(row.tobytes()) for row in state])  # so that the samples follow from what is seen
        said = np.array(from_bytes(tensors["words"].cpu().numpy()), object) if self.words else None
        seen = Observation(state, {name: pixels.cpu().numpy() for name, pixels in frames}, None, keys, keys, said)
        samples = self.tensor(self._policy.sample(seen, self.config.candidates))
        unit = torch.stack([self.normalizer.to_unit(each, tensors["state"]) for each in samples.unbind(1)], dim=1)
        return {"features": self.normalizer.state_features(tensors["state"]), _SAMPLES: unit}

    def decoding_stages(self) -> list[Stage]:
        def pick(given: Tensors) -> Tensors:
            rows = torch.arange(len(given["noise"]), device=self.device)
            return {"chunks": given[_SAMPLES][rows, rows % self.config.candidates * (given["noise"][:, 0] != 0)]}

        return [Stage("head", pick)]
