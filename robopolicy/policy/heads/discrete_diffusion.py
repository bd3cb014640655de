"""Discrete Diffusion VLA's head (arXiv 2508.20072): binned actions, unmasked over a few rounds, the surest first.

A kept token is masked again when enough others have become surer than it was. The paper uses two thresholds for that.
"""

import math

import torch
from torch import Tensor, nn

from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.base import Head, MakeBody
from robopolicy.policy.heads.bins import SLOT_SIZE, Bins, pick
from robopolicy.policy.stages import Stage, Tensors

_TINY = 1e-9


class DiscreteDiffusionHead(Head):
    still_masked: Tensor  # (rounds,): how many tokens are, after each

    def build(self, make_body: MakeBody) -> None:
        count, rounds = math.prod(self.chunk_shape), self.config.rounds
        self.body, self.bins = make_body(count, SLOT_SIZE, self.config.bins), Bins(self.config, self.chunk_shape[1])
        self.noise_shape = (rounds, 2, count)  # one number to pick each token, and one to rank it
        shares = torch.cos(torch.pi / 2 * torch.arange(1, rounds + 1) / rounds)
        self.register_buffer("still_masked", (count * shares + 1e-4).long(), persistent=False)

    def fit(self, chunks: Tensor) -> None:
        self.bins.fit(chunks)

    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        tokens = draws.tiled(self.bins.to_tokens(chunks))
        share, chance = torch.cos(torch.pi / 2 * draws.uniform(1)), draws.uniform(tokens.shape[1])
        masked = chance <= share.maximum(chance.amin(1, keepdim=True))  # at least one
        logits = self._logits(self.prepared_for(encoded, draws), tokens, ~masked)
        return (nn.functional.cross_entropy(logits.mT, tokens, reduction="none") * masked).sum(1) / masked.sum(1)

    def stages(self) -> list[Stage]:
        return [
            Stage("prefix", self._begin),
            Stage("head", self._unmask, self.config.rounds, self.body.large),
            Stage("bins", lambda given: {"chunks": self.bins.to_chunks(given["tokens"])}),
        ]

    def _logits(self, prepared: Tensors, tokens: Tensor, known: Tensor) -> Tensor:
        return self.body(prepared, self.bins.to_slots(tokens, known), known.float().mean(1, keepdim=True))  # type: ignore[no-any-return]

    def _begin(self, given: Tensors) -> Tensors:
        """`certainty` is a kept token's probability when it was picked, and 0 for a masked one."""
        certainty = torch.zeros_like(given["noise"][:, 0, 0])
        tokens = certainty.long()
        return self.body.prepare(given) | {"tokens": tokens, "certainty": certainty, "step": tokens.new_zeros(1)}

    def _unmask(self, given: Tensors) -> Tensors:
        step, known = given["step"], given["certainty"] > 0
        picking, ranking = given["noise"].index_select(1, step)[:, 0].unbind(1)
        picked, chance = pick(self._logits(given, given["tokens"], known), picking)
        certainty = torch.where(known, given["certainty"], chance + _TINY)
        # Without noise on the ranks, which fades, whichever mode is a little likelier would win every time.
        score = certainty.log() + (1 - step / self.config.rounds) * ranking
        from_least_sure = score.argsort(1).argsort(1)
        kept = from_least_sure >= self.still_masked.index_select(0, step)
        return {"tokens": torch.where(known, given["tokens"], picked), "certainty": certainty * kept, "step": step + 1}
