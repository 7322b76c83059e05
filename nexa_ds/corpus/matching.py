"""Check that a corpus was encoded as a model reads: with its vocabulary, start token, splitting and chat template."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nexa_ds.corpus.chat import _FIRST_TEMPLATE, CHAT_TEMPLATE
from nexa_ds.corpus.tokenizer import Tokenizer, load_tokenizer
from nexa_ds.errors import InputError

_PROBE = " The  DNA of E. coli has 4,641,652 bp;\n\n1. it's\t x² ≤ 10⁻³ Å, CAFE\u0301 ﬁt 酶  42 \\frac{a}{b}!\r\n"
_RECORD = "encoding_fingerprint"


def _encoding_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """What decides a document's ids besides the vocabulary, which is all that `Tokenizer.fingerprint` covers."""
    return {
        "start token": tokenizer._start_ids,
        "chat template": tokenizer._chat.text,
        "way of splitting text": tokenizer.encode(_PROBE),
    }


def _encoding_fingerprint(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(_encoding_of(tokenizer)).encode()).hexdigest()


def _difference(part: Path, manifest: dict[str, Any], tokenizer: Tokenizer, is_new_model: bool = False) -> str:
    """Name what a corpus has another of than `tokenizer`, or return "".

    A corpus without the record spelled all special tokens out. Only a model that has not trained on one minds that.
    """
    if manifest["tokenizer_fingerprint"] != tokenizer.fingerprint:
        return "tokenizer"
    if manifest.get(_RECORD) == _encoding_fingerprint(tokenizer):
        return ""
    own, wanted = _encoding_of(load_tokenizer(part)), _encoding_of(tokenizer)
    if not manifest.get("dialogues"):  # Nexa's two templates agree on a single exchange
        for encoding in (own, wanted):
            encoding["chat template"] = encoding["chat template"].replace(_FIRST_TEMPLATE, CHAT_TEMPLATE)
    if different := [key for key in wanted if own[key] != wanted[key]]:
        return " and ".join(different)
    return "encoding of added tokens" * bool(is_new_model and _RECORD not in manifest and tokenizer._content_tokens)


def _check_alike(parts: Sequence[tuple[Path, dict[str, Any]]]) -> None:
    """Raise unless corpora with one vocabulary were also encoded alike. Those with equal records are not opened."""
    kinds = {
        (manifest.get(_RECORD), bool(manifest.get("dialogues"))): (path, manifest) for path, manifest in parts[::-1]
    }
    (first, _), *others = sorted(kinds.values(), key=lambda part: not part[1].get("dialogues"))
    for path, manifest in others:
        if difference := _difference(path, manifest, load_tokenizer(first)):
            raise InputError(f"{path} has another {difference} than {first}. Prepare it again with --tokenizer {first}")
