"""Instructions as token numbers. Training and every runtime use this one class, which needs no torch."""

import re
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from robopolicy.arrays import Floats, Ints
from robopolicy.errors import UserError
from robopolicy.files import atomic_path
from robopolicy.seeds import normal

TOKENIZER = "tokenizer.json"
ABSENT = -1  # in place of a token, after an instruction's end
VOCABULARY_SIZE = 4096  # of a policy that learns its words from the data
SKETCH_SIZE = 32
_UNKNOWN = "[unknown]"
_MOST_CHARACTERS = 2000
_MOST_BYTES = 1024  # of an instruction


class Words:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """The tokenizer's padding sets how many tokens an instruction may have."""
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A user's "<image>" is text, like any other.
        self._tokenizer, self._length = tokenizer, (tokenizer.padding or {})["length"]
        self._unknown = tokenizer.token_to_id(_UNKNOWN)
        self._row = lru_cache(maxsize=10_000)(self._encode)

    @classmethod
    def read(cls, path: Path, length: int | None = None) -> Self:
        """A file of ours, or with `length` a published one."""
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # It raises no narrower kind.
            raise UserError(f"Cannot read {path}: {error}") from error
        if length:
            tokenizer.enable_padding(length=length)
        return cls(tokenizer)

    @classmethod
    def learn(cls, instructions: Iterable[str], length: int, known: "Words | None" = None) -> Self:
        """A token for each word of `instructions`, whatever its case. Those that were `known` keep their numbers."""
        lower = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
        split = pre_tokenizers.Split(Regex(r"\W+"), "removed")
        numbers = known._tokenizer.get_vocab() if known else {_UNKNOWN: 0}
        for instruction in instructions:
            for word, _ in split.pre_tokenize_str(lower.normalize_str(instruction)):
                numbers.setdefault(word, len(numbers))
        if len(numbers) > VOCABULARY_SIZE:
            raise UserError(f"The instructions have over {VOCABULARY_SIZE} different words. Use the recipe 'vla'.")
        tokenizer = Tokenizer(models.WordLevel(numbers, _UNKNOWN))
        tokenizer.normalizer, tokenizer.pre_tokenizer = lower, split
        tokenizer.enable_padding(length=length)
        return cls(tokenizer)

    def __call__(self, instructions: Iterable[str]) -> Ints:
        """(B, length), filled up with ABSENT. Words that a learned vocabulary lacks are left out."""
        return np.stack([self._row(instruction) for instruction in instructions])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def write(self, folder: Path) -> None:
        with atomic_path(folder / TOKENIZER) as scratch:
            scratch.write_text(self._tokenizer.to_str(), "utf-8")

    def _encode(self, instruction: str) -> Ints:
        if not isinstance(instruction, str) or not 0 < len(instruction.strip()) <= _MOST_CHARACTERS:
            raise UserError(f"An instruction is text of 1 to {_MOST_CHARACTERS} characters, not {instruction!r:.80}.")
        # With a space in front, the first word has the token that it would have anywhere else.
        found = self._tokenizer.encode(" " + " ".join(instruction.split()), add_special_tokens=False)
        pairs = zip(found.ids, found.attention_mask, strict=True)
        tokens = [token for token, present in pairs if present and token != self._unknown]
        if not tokens:
            raise UserError(f"The policy knows none of the words in the instruction {instruction!r}.")
        if len(tokens) > self._length:
            raise UserError(
                f"The instruction {instruction!r} has {len(tokens)} tokens, and the policy's --instruction-length is "
                f"{self._length}."
            )
        return np.array(tokens + [ABSENT] * (self._length - len(tokens)), np.int64)


def sketch(instructions: Iterable[str]) -> Floats:
    """(B, SKETCH_SIZE): the sum of a fixed random vector for each word, which needs no vocabulary."""
    return np.stack([_sketch(str(text)) for text in instructions])


@lru_cache(maxsize=10_000)
def _sketch(instruction: str) -> Floats:
    keys = np.array([zlib.crc32(word.encode()) for word in re.findall(r"\w+", instruction.lower())], np.int64)
    return normal(keys, SKETCH_SIZE).sum(0) / 3


def as_bytes(instructions: Iterable[str]) -> Ints:
    """UTF-8, in which instructions travel to a policy that has its own tokenizer."""
    rows = [list(str(text).encode()) for text in instructions]
    if not all(0 < len(row) <= _MOST_BYTES for row in rows):
        raise UserError(f"An instruction is text of 1 to {_MOST_BYTES} bytes.")
    return np.array([row + [ABSENT] * (_MOST_BYTES - len(row)) for row in rows], np.int64)


def from_bytes(words: Ints) -> list[str]:
    return [bytes(row[row != ABSENT].tolist()).decode() for row in words]
