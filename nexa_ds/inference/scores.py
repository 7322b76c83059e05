"""Bits per byte: a loss that does not depend on the tokenizer."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nexa_ds.tokenizer.tokenizer import Tokenizer


class TextSizes:
    """The UTF-8 bytes of text that each token stands for. A control token, such as a document's end, has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend, letter, self._start = tokenizer.backend, tokenizer.encode("a"), tokenizer.start_ids[-1:]
        texts = backend.decode_batch([[*letter, token] for token in range(tokenizer.size)], False)
        skip = len(tokenizer.decode(letter))  # after a letter, since some decoders drop a leading space
        self._sizes = np.array([len(text[skip:].encode()) for text in texts])
        adds_a_space = tokenizer.decode_after_text(letter) == " a"  # before each text, as SentencePiece does
        self._added = np.array([adds_a_space and text[skip:].startswith(" ") for text in texts])
        for token in (token for token, text in enumerate(texts) if "\ufffd" in text):  # it holds part of a character
            name = backend.id_to_token(token) or ""
            if "\ufffd" not in name:
                self._sizes[token] = 1 if re.fullmatch(r"<0x..>", name) else len(name)
        control = [token for token, added in backend.get_added_tokens_decoder().items() if added.special]
        self._sizes[[*control, tokenizer.end_id]] = 0

    def nats_and_bytes(self, tokens: np.ndarray, labels: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """Each token's loss and the size of the text that it predicts, as [2, tokens]. Both are 0 without any."""
        sizes = np.where(labels >= 0, self._sizes.take(labels, mode="clip"), 0)
        added = np.isin(tokens, self._start) & self._added.take(labels, mode="clip")
        return np.where(sizes > 0, [losses, sizes - added], 0).astype(np.float64)


def bits_per_byte(sums: np.ndarray, domains: Sequence[str]) -> dict[str, Any]:
    """The fields of an evaluation, from each domain's nats and bytes as [domains, 2]."""
    nats, size = sums.sum(0).tolist()
    return {
        "bits_per_byte": nats / size / math.log(2) if size else None,
        "bits_per_byte_by_domain": {
            name: own[0] / own[1] / math.log(2) for name, own in zip(domains, sums.tolist(), strict=True) if own[1]
        },
    }


class BitsByDocument:
    """Sums over documents, for bits per byte and its standard error. A document's tokens are not independent."""

    def __init__(self, domains: Sequence[str]) -> None:
        self._domains = domains
        self._moments = np.zeros((len(domains), 3, 3))  # the products of 1, a document's nats, and its bytes

    def add(self, domain: int, nats: float, size: float) -> None:
        if size:
            self._moments[domain] += np.outer([1, nats, size], [1, nats, size])

    def result(self) -> dict[str, Any]:
        fields = bits_per_byte(self._moments[:, 0, 1:], self._domains)
        errors = dict(zip(self._domains, map(_standard_error, self._moments), strict=True))
        return fields | {
            "bits_per_byte_stderr": _standard_error(self._moments.sum(0)),
            "bits_per_byte_stderr_by_domain": {name: errors[name] for name in fields["bits_per_byte_by_domain"]},
            "val_bytes": int(self._moments[:, 0, 2].sum()),
        }


def _standard_error(moments: np.ndarray) -> float | None:
    """That of a ratio of two sums, by the delta method."""
    count, nats, size = moments[0].tolist()
    if count < 2:
        return None
    residual = np.array([0, 1, -nats / size])
    return math.sqrt(max(0, residual @ moments @ residual) * count / (count - 1)) / size / math.log(2)
