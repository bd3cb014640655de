"""OpenVLA's head (arXiv 2406.09246): binned actions, decoded one token after another.

Unlike OpenVLA it decodes a whole chunk, and its tokens have layers of their own instead of words of the vocabulary.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from robopolicy.errors import UserError
from robopolicy.policy.draws import Draws
from robopolicy.policy.heads.base import Exploring, Head, MakeBody
from robopolicy.policy.heads.bins import SLOT_SIZE, Bins, pick
from robopolicy.policy.heads.bodies import TransformerBody
from robopolicy.policy.stages import Stage, Tensors, run_stages

_MOST_TOKENS = 1000  # repeats that a bundle allows


class TokenHead(Head):
    body: TransformerBody

    def build(self, make_body: MakeBody) -> None:
        self._count = math.prod(self.chunk_shape)
        body = make_body(self._count, SLOT_SIZE, self.config.bins)
        if not isinstance(body, TransformerBody):
            raise UserError("The head 'tokens' decodes in order, so it needs --body transformer or language-model.")
        if self._count > _MOST_TOKENS:
            raise UserError(f"A chunk of {self._count} tokens is over the limit of {_MOST_TOKENS}. Lower --horizon.")
        self.body, self.bins, self.noise_shape = body, Bins(self.config, self.chunk_shape[1]), (self._count,)

    def fit(self, chunks: Tensor) -> None:
        self.bins.fit(chunks)

    def loss(self, encoded: Tensors, chunks: Tensor, draws: Draws) -> Tensor:
        tokens = self.bins.to_tokens(chunks)
        return self._surprise(encoded, tokens, 1.0).mean(1)

    @property
    def has_likelihoods(self) -> bool:
        return True

    def explore(self, encoded: Tensors, noise: Tensor, how: Exploring) -> tuple[Tensor, Tensor]:
        drawn = run_stages(self.stages(how.temperature), encoded | {"noise": torch.randn_like(noise)})
        return drawn["chunks"], drawn["tokens"]

    def log_likelihoods(self, encoded: Tensors, trace: Tensor, how: Exploring) -> Tensor:
        return -self._surprise(encoded, trace, how.temperature)[:, : self.config.execute * self.chunk_shape[1], None]

    def stages(self, temperature: float = 1.0) -> list[Stage]:
        return [
            Stage("prefix", self._begin, large=self.body.large),
            Stage("head", partial(self._next_token, temperature), self._count, self.body.large),
            Stage("bins", lambda given: {"chunks": self.bins.to_chunks(given["tokens"])}),
        ]

    def _surprise(self, encoded: Tensors, tokens: Tensor, temperature: float) -> Tensor:
        slots = self._previous(tokens)
        logits = self.body(self.body.prepare(encoded), slots, torch.zeros_like(slots[:, 0, :1]), causal=True)
        return nn.functional.cross_entropy(logits.mT / temperature, tokens, reduction="none")

    def _previous(self, tokens: Tensor) -> Tensor:
        """Each slot shows the token before its own."""
        return nn.functional.pad(self.bins.to_slots(tokens, torch.ones_like(tokens))[:, :-1], (0, 0, 1, 0))

    def _begin(self, given: Tensors) -> Tensors:
        prepared, tokens = self.body.prepare(given), torch.zeros_like(given["noise"], dtype=torch.int64)
        return prepared | self.body.remember_prefix(prepared) | {"tokens": tokens, "step": tokens.new_zeros(1)}

    def _next_token(self, temperature: float, given: Tensors) -> Tensors:
        tokens, step = given["tokens"], given["step"]
        logits, memory = self.body.next_slot(given, self._previous(tokens).index_select(1, step), step)
        token, _ = pick(logits / temperature, given["noise"].index_select(1, step))
        here = torch.arange(self._count, device=step.device) == step
        return memory | {"tokens": torch.where(here, token, tokens), "step": step + 1}
