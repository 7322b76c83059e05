"""Score multiple-choice questions by likelihood, as lm-evaluation-harness does."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.errors import InputError
from nexa_ds.ingest.questions import Question
from nexa_ds.keys import key64
from nexa_ds.tokenizer.tokenizer import Tokenizer


class Benchmark:
    """A benchmark, encoded for one model. A question that is longer than `seq_len` tokens loses its beginning."""

    def __init__(self, name: str, questions: Sequence[Question], tokenizer: Tokenizer, seq_len: int) -> None:
        self.name, self._questions, self._seq_len = name, questions, seq_len
        self.fingerprint = f"{key64(json.dumps(questions)):016x}"
        self.chunks: list[Chunk] = []
        self._places: dict[tuple[str, str], int] = {}  # equal choices share a chunk, so that they tie exactly
        self._shortened = 0
        for question in questions:
            start, longest = len(tokenizer.prompt_ids(question.prompt)), 0
            for choice in question.choices:
                ids = np.array(tokenizer.prompt_ids(f"{question.prompt} {choice}"), np.int32)
                if len(ids) - start > seq_len:
                    raise InputError(
                        f"A choice in {name} has {len(ids) - start:,} tokens, and the model reads {seq_len:,} at a "
                        f"time: {choice[:40]!r}. Shorten it, or raise the sequence length."
                    )
                if self._places.setdefault((question.prompt, choice), len(self.chunks)) == len(self.chunks):
                    tokens, labels = ids[:-1], np.where(np.arange(1, len(ids)) < start, IGNORED, ids[1:])
                    whole = Chunk(0, tokens, labels, np.zeros(len(tokens), np.uint8))
                    self.chunks.append(whole.part(-seq_len, len(tokens)))
                longest = max(longest, len(ids) - 1)
            self._shortened += longest > seq_len

    def warn(self, notify: Callable[[str], None]) -> None:
        if self._shortened:
            notify(
                f"Warning: {self._shortened:,} of the {len(self._questions):,} questions of {self.name} are longer "
                f"than {self._seq_len:,} tokens, and are scored without their beginning."
            )

    def grade(self, likelihoods: Sequence[float]) -> dict[str, Any]:
        """From each chunk's log-likelihood. `accuracy_norm` divides that by the choice's length in characters."""
        right = np.zeros(2)
        for prompt, choices, answer in self._questions:
            own = np.array([likelihoods[self._places[prompt, choice]] for choice in choices])
            right += np.stack([own, own / list(map(len, choices))]).argmax(1) == answer
        count = len(self._questions)
        accuracy, normalised = (right / count).tolist() if np.isfinite(likelihoods).all() else (math.nan, math.nan)
        return {
            "accuracy": accuracy,
            "examples": count,
            "stderr": math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None,
            "accuracy_norm": normalised,
            "chance": sum(1 / len(question.choices) for question in self._questions) / count,
            "fingerprint": self.fingerprint,
        }
