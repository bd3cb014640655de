"""Denoising diffusion, as in Diffusion Policy (arXiv 2303.04137), on diffusers' schedulers.

Only samplers that add no noise after the first are offered, so that a chunk can be steered and exported.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.base import Denoiser, MakeBody
from robopolicy.policy.stages import Tensors

_LEVELS = 100
_LARGEST = 6.0  # of a normalised action, to which DDIM clips each guess


class DiffusionHead(Denoiser):
    def build(self, make_body: MakeBody) -> None:
        from diffusers.schedulers.scheduling_ddim import DDIMScheduler
        from diffusers.schedulers.scheduling_dpmsolver_multistep import DPMSolverMultistepScheduler

        super().build(make_body)
        config = self.config
        self._noising: Any = DDIMScheduler(
            num_train_timesteps=_LEVELS,  # by name, or `from_config` would take it for a default
            beta_schedule="squaredcos_cap_v2",
            prediction_type=config.prediction,
            clip_sample_range=_LARGEST,
            # The noisiest level holds no signal, so nothing follows there from a guess of the noise.
            timestep_spacing="trailing" if config.prediction == "sample" else "leading",
        )
        kind: Any = DDIMScheduler if config.scheduler == "ddim" else DPMSolverMultistepScheduler
        self._sampler = kind.from_config(self._noising.config)
        self._sampler.set_timesteps(config.diffusion_steps)
        self._levels: list[int] = self._sampler.timesteps.tolist()
        self.guesses_the_chunk = config.prediction == "sample"

    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        clean, noise, level = draws.tiled(chunks), draws.normal(*self.chunk_shape), (_LEVELS * draws.uniform(1)).long()
        noisy = self._noising.add_noise(clean, noise, level[:, 0])
        guess: Tensor = self.body(self.prepared_for(encoded, draws), noisy, 1 - level / _LEVELS)
        return (guess - (clean if self.config.prediction == "sample" else noise)).square().mean((1, 2))

    @property
    def step_count(self) -> int:
        return len(self._levels)

    @property
    def has_likelihoods(self) -> bool:
        return self.config.scheduler == "ddim"

    def step(self, prepared: Tensors, point: Tensor, number: int, sampler: Any = None) -> Tensor:
        level = self._levels[number]
        guess = self.body(prepared, point, torch.full_like(point[:, 0, :1], 1 - level / _LEVELS))
        return (sampler or self._sampler).step(guess, level, point).prev_sample  # type: ignore[no-any-return]

    def forward(self, encoded: Tensors, point: Tensor) -> Tensor:
        prepared, sampler = self.body.prepare(encoded), copy.copy(self._sampler)
        if self.config.scheduler == "dpm-solver":  # It remembers its steps, which a stateless policy must not.
            sampler.model_outputs = list(sampler.model_outputs)
            sampler.set_begin_index(0)
        for number in range(self.step_count):
            point = self.step(prepared, point, number, sampler)
        return point
