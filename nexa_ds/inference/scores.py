"""The evaluator that training and `nexa eval` share: loss, bits per byte and expert use, by domain."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nexa_ds.corpus.chunks import IGNORED
from nexa_ds.model.routing import expert_use
from nexa_ds.tokenizer.tokenizer import Tokenizer


class _TextSizes:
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


class Scores:
    """Sums over the scored tokens of a model with `routing` = (layers, experts). Those of several ranks add up."""

    def __init__(self, tokenizer: Tokenizer, domains: Sequence[str], routing: tuple[int, int]) -> None:
        self._sizes, self._domains = _TextSizes(tokenizer), domains
        self.sums = np.zeros((len(domains), 4))  # loss and count of the labelled tokens; nats and bytes of their text
        self.choices = np.zeros((len(domains), *routing))  # tokens routed
        self._moments = np.zeros((len(domains), 3, 3))  # the products of 1, a document's nats, and its bytes

    def add(self, domain: int, tokens: np.ndarray, labels: np.ndarray, losses: np.ndarray, chosen: np.ndarray) -> None:
        """Count some tokens of one domain, with their losses and their experts as [layers, tokens, used]."""
        layers, experts = self.choices.shape[1:]
        text = self._sizes.nats_and_bytes(tokens, labels, losses).sum(1)
        self.sums[domain] += losses.sum(dtype=float), (labels != IGNORED).sum(), *text
        cells = (chosen + experts * np.arange(layers)[:, None, None]).ravel()
        self.choices[domain] += np.bincount(cells, minlength=layers * experts).reshape(layers, experts)

    def end_document(self, domain: int) -> None:
        """For standard errors: the text since the last call is one sample, as its tokens are not independent."""
        nats, size = self.sums[domain, 2:] - self._moments[domain, 0, 1:]
        if size:
            self._moments[domain] += np.outer([1, nats, size], [1, nats, size])

    def result(self) -> dict[str, Any]:
        """The fields of a line in evals.jsonl."""
        loss, count, nats, size = self.sums.sum(0).tolist()
        rows = {name: row for name, row in zip(self._domains, self.sums.tolist(), strict=True) if row[1]}
        routed = {
            name: own.astype(int).tolist()
            for name, own in zip(self._domains, self.choices, strict=True)
            if name in rows and own.size
        }
        return {
            "val_loss": loss / count if count else None,
            "val_loss_by_domain": {name: row[0] / row[1] for name, row in rows.items()},
            "val_tokens": int(count),
            **expert_use(routed),
            "expert_tokens": routed,
            "bits_per_byte": nats / size / math.log(2) if size else None,
            "bits_per_byte_by_domain": {name: row[2] / row[3] / math.log(2) for name, row in rows.items() if row[3]},
        }

    def standard_errors(self) -> dict[str, Any]:
        by_domain = zip(self._domains, self._moments, strict=True)
        return {
            "bits_per_byte_stderr": _standard_error(self._moments.sum(0)),
            "bits_per_byte_stderr_by_domain": {name: _standard_error(own) for name, own in by_domain if own.any()},
            "val_bytes": int(self.sums[:, 3].sum()),
        }


def _standard_error(moments: np.ndarray) -> float | None:
    """That of a ratio of two sums, by the delta method."""
    count, nats, size = moments[0].tolist()
    if count < 2:
        return None
    residual = np.array([0, 1, -nats / size])
    return math.sqrt(max(0, residual @ moments @ residual) * count / (count - 1)) / size / math.log(2)
