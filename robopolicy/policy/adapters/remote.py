"""A policy on a server that speaks openpi's protocol: ours, or openpi's own."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from robopolicy import openpi
from robopolicy.arrays import Floats
from robopolicy.contracts import Observation, Timing
from robopolicy.errors import UserError
from robopolicy.reflex import Reflex
from robopolicy.seeds import combine
from robopolicy.spec import Spec

_CONNECT_SECONDS, _REPLY_SECONDS = 5.0, 60.0  # The daemon has a much tighter deadline of its own.


class RemotePolicy:
    """A server that does not describe its policy gets all that is `offered`, and its answer sets the chunk length."""

    def __init__(self, address: str, offered: Spec | None, instruction: str) -> None:
        self._address, self._instruction, key = address, instruction, os.environ.get(openpi.KEY_VARIABLE)
        with self._talking():
            self._connection = connect(
                address,
                additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
                compression=None,
                proxy=None,
                max_size=openpi.LARGEST_MESSAGE,
                open_timeout=_CONNECT_SECONDS,
                close_timeout=1,
                ping_interval=None,  # openpi's server answers no ping while it computes.
            ).__enter__()
            weakref.finalize(self, self._connection.close)
            greeting = self._receive()
            about = msgspec.convert(greeting.get("robopolicy"), openpi.About | None)
        self._ours, self._most_samples = about is not None, about.most_samples if about else 0
        self.reflex = Reflex.from_arrays(greeting) if about else None
        if about:
            self.spec, self.timing = about.spec, about.timing
        elif offered:
            self.spec = msgspec.structs.replace(offered, sim_state=())
            horizon = len(self._infer(Observation.blank(self.spec, Timing(1, 1, 1)), {}, (1, len(offered.action))))
            self.timing = Timing(1, horizon, (horizon + 1) // 2)
        else:
            raise UserError(
                f"The server at {address} does not say what its policy observes, so it needs a task or a robot."
            )

    def sample(self, observation: Observation, n: int = 1) -> Floats:
        observation = observation.prepared_for(self.spec, self.timing)
        if 1 < n <= self._most_samples:
            return self._each(observation, {"samples": n}, (n, self.timing.horizon, len(self.spec.action)))
        chunks = []
        for draw in range(n):
            if draw and observation.episode is not None:  # The server would repeat its answer for the same keys.
                observation = replace(observation, episode=combine(observation.episode, draw) & (2**63 - 1))
            chunks.append(self._each(observation, {}, (self.timing.horizon, len(self.spec.action))))
        return np.stack(chunks, axis=1)

    def plan(self, observation: Observation) -> Floats:
        assert self.reflex is not None
        prepared = observation.prepared_for(self.spec, self.timing)
        return self._each(prepared, {"plan": True}, (self.timing.horizon, self.reflex.plan_width))

    def _each(self, seen: Observation, asked: dict[str, Any], shape: tuple[int, ...]) -> Floats:
        answers = [self._infer(seen[row : row + 1], asked, shape) for row in range(len(seen))]
        if any(answer.shape != shape for answer in answers):
            raise UserError(f"The server at {self._address} gave a chunk that is not {self.timing.horizon} steps long.")
        return np.array(answers, np.float32)

    def _infer(self, seen: Observation, asked: dict[str, Any], shape: tuple[int, ...]) -> Floats:
        """An answer of that shape, but for its first size."""
        frames = slice(None) if self._ours else -1
        prompt = self._instruction if seen.instruction is None else seen.instruction[0]
        message: dict[str, Any] = {"observation/state": seen.state[0, frames], "prompt": prompt, **asked}
        message |= {f"observation/{camera}": images[0, frames] for camera, images in seen.images.items()}
        if self._ours and seen.episode is not None and seen.step is not None:
            message |= {"episode": int(seen.episode[0]), "step": int(seen.step[0])}
        with self._talking():
            self._connection.send(openpi.pack(message))
            actions = self._receive().get("actions")
        if not isinstance(actions, np.ndarray) or actions.shape[1:] != shape[1:] or not len(actions):
            found = f"of shape {actions.shape}" if isinstance(actions, np.ndarray) else "that are no array"
            raise UserError(f"The server at {self._address} gave actions {found}, not (steps, {shape[-1]}).")
        return actions

    def _receive(self) -> dict[str, Any]:
        message = self._connection.recv(_REPLY_SECONDS)
        if isinstance(message, str):  # openpi sends a whole traceback, whose last line is the error.
            last = "".join(filter(str.isprintable, message.strip().rpartition("\n")[2]))
            raise UserError(f"The server at {self._address} reports: {last[:500]}")
        return openpi.unpack(message)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, WebSocketException, ValueError, msgspec.ValidationError) as error:
            hint = f" Set {openpi.KEY_VARIABLE} to its key." if "401" in str(error) else ""
            raise UserError(f"Cannot talk to the server at {self._address}: {error}.{hint}") from error
