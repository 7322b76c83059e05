"""Describe a tokenizer to llama.cpp, which has its own code for a few kinds and cannot read tokenizer.json."""

import json
import re
from typing import Any, NamedTuple

from gguf import GGUFWriter, TokenType

from nexa_ds.errors import InputError
from nexa_ds.tokenizer.tokenizer import Tokenizer

_CONTRACTIONS, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BY_LETTERS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_BY_CASE = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+%(end)s|{_LEAD}{_UPPER}+{_LOWER}*%(end)s|%(digits)s| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|"
    + _SPACES
)
# llama.cpp's name for each byte-level BPE, by its steps and by whether a word in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_BY_LETTERS % r"\p{N}", "bytes"), False): "qwen2",
    ((_BY_LETTERS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
    ((_BY_LETTERS % r"\p{N}{1,3}", "bytes"), False): "smaug-bpe",
    ((_BY_CASE % {"end": "", "digits": r"\p{N}"}, "bytes"), True): "tekken",
    ((_BY_CASE % {"end": f"{_CONTRACTIONS}?", "digits": r"\p{N}{1,3}"}, "bytes"), False): "gpt-4o",
}
_SPACE = "▁"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_ADD_SPACE = {"type": "Prepend", "prepend": _SPACE}
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_KEEP_SPACES_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class _Kind(NamedTuple):
    """llama.cpp's names for a tokenizer, and how it departs from the original, if it does."""

    model: str
    pre: str = "default"
    adds_space: bool = False
    inexact: str = ""
    notice: str = ""


def write_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int, name: str, allow_inexact: bool) -> str:
    """Add the tokenizer, padded to `size`, and the model's `name`. Returns a notice, or "". Raises if ids differ."""
    definition = json.loads(tokenizer.backend.to_str())
    kind, merges = _kind_of(definition), definition["model"]["merges"]
    if len(tokenizer.start_ids) > 1:
        raise _refusal("it starts a text with several tokens")
    # llama.cpp strips spaces as Phi-3 does if the name says Phi-3, and then fails on any other vocabulary.
    if _strips_as_phi3(definition["added_tokens"]):
        writer.add_name(f"{name} (Phi-3)")
    else:
        writer.add_name(re.sub("(?i)(phi)-?3", r"\1 3", name))
        kind = _without_stripping(kind, definition["added_tokens"], tokenizer)
    if kind.inexact and not allow_inexact:
        raise _refusal(kind.inexact, "Pass --inexact-tokenizer to accept that, or use")
    tokens = [tokenizer.backend.id_to_token(index) for index in range(size)]
    types = dict.fromkeys(_BYTES * (kind.model == "llama"), TokenType.BYTE)
    for added in definition["added_tokens"]:
        if not _is_spaces(added["content"]):
            types[added["content"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if unknown := definition["model"]["unk_token"]:
        types[unknown] = TokenType.UNKNOWN
        writer.add_unk_token_id(tokens.index(unknown))
    writer.add_tokenizer_model(kind.model)
    writer.add_tokenizer_pre(kind.pre)
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types([types.get(token, TokenType.NORMAL) if token else TokenType.UNUSED for token in tokens])
    if kind.model == "llama":  # it merges the pair whose result scores highest
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    else:  # the format has no empty list, and no text holds this pair
        writer.add_token_merges([" ".join(pair) for pair in merges] or [f"{_SPACE} {_SPACE}"])
    writer.add_add_space_prefix(kind.adds_space)
    _write_roles(writer, tokenizer)
    notices = [f"Warning: {kind.inexact}." if kind.inexact else kind.notice]
    if tokenizer.start_ids and not tokenizer.chat_template.sample().startswith(tokenizer.named_tokens["bos_token"]):
        notices.append(
            "Warning: llama.cpp puts the start token before a conversation, which the chat template does not."
        )
    return " ".join(filter(None, notices))


def _strips_as_phi3(added: list[dict[str, Any]]) -> bool:
    return {*_KEEP_SPACES_IN_PHI3, "</s>"} <= {token["content"] for token in added} and all(
        not token["lstrip"] and token["rstrip"] != (token["content"] in _KEEP_SPACES_IN_PHI3) for token in added
    )


def _without_stripping(kind: _Kind, added: list[dict[str, Any]], tokenizer: Tokenizer) -> _Kind:
    """Keeping the spaces beside a token changes every conversation only if the chat template puts some there."""
    left, right = ([token["content"] for token in added if token[side]] for side in ("lstrip", "rstrip"))
    if not left and not right:
        return kind
    cause = f"llama.cpp keeps the spaces beside tokens such as {[*right, *left][-1]}, which the tokenizer drops"
    spaced = [rf"\s{re.escape(token)}" for token in left] + [rf"{re.escape(token)}\s" for token in right]
    if re.search("|".join(spaced), tokenizer.chat_template.sample()):
        return kind._replace(inexact=kind.inexact or cause)
    return kind._replace(notice=f"{kind.notice} {cause}. Give it messages with no space at either end.".lstrip())


def _is_spaces(token: str) -> bool:
    """Gemma's runs of spaces are added tokens, but arise from merges, and llama.cpp would print their marks."""
    return not token.strip(_SPACE)


def _write_roles(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    named = {role: tokenizer.id_of(token) for role, token in tokenizer.named_tokens.items()}
    writer.add_bos_token_id([*tokenizer.start_ids, named.get("bos_token", tokenizer.end_id)][0])
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_add_eos_token(False)
    writer.add_pad_token_id(named["pad_token"])
    # It has room for three that end a reply.
    ends = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(ends, tokenizer.stop_ids, strict=False):
        add(token)
    writer.add_chat_template(tokenizer.chat_template.text)


def _kind_of(definition: dict[str, Any]) -> _Kind:
    model = definition["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _refusal(f"it is a {model['type']} model of a kind that llama.cpp does not have")
    for added in definition["added_tokens"]:
        if added["single_word"]:
            raise _refusal(f"its added token {added['content']} depends on the spaces around it")
    normalizers, splits = _steps(definition["normalizer"], "normalizers"), _steps(definition["pre_tokenizer"])
    if not any(step["type"] == "ByteLevel" for step in splits):
        return _sentencepiece(definition, normalizers, splits)
    if normalizers not in ([], [{"type": "NFC"}]):
        raise _refusal(f"it rewrites text before splitting it ({', '.join(step['type'] for step in normalizers)})")
    steps = tuple(name for step in splits for name in _names(step))
    if (pre := _PRE_TOKENIZERS.get((steps, model["ignore_merges"]))) is None:
        raise _refusal(f"it splits text in a way that llama.cpp does not know ({', then '.join(steps):.200})")
    notice = "llama.cpp does not compose accents, as this tokenizer does. Give it text in Unicode's usual form, NFC."
    return _Kind("gpt2", pre, notice=notice if normalizers else "")


def _sentencepiece(definition: dict[str, Any], normalizers: list[Any], splits: list[Any]) -> _Kind:
    vocabulary, merges = definition["model"]["vocab"], set(map(tuple, definition["model"]["merges"]))
    if not definition["model"]["byte_fallback"] or not all(byte in vocabulary for byte in _BYTES):
        raise _refusal("it has no token for each byte")
    added = {token["content"] for token in definition["added_tokens"] if not _is_spaces(token["content"])}
    for token in vocabulary.keys() - added - set(_BYTES):
        for pair in ((token[:cut], token[cut:]) for cut in range(1, len(token))):
            if pair[0] in vocabulary and pair[1] in vocabulary and pair not in merges:
                raise _refusal(f"llama.cpp would join any two parts of a token, such as {pair}, and it does not")
    if normalizers and (token := next((one for one in definition["added_tokens"] if one["normalized"]), None)):
        raise _refusal(f"its added token {token['content']} takes in the space before it")
    if splits in ([], [_SPLIT_AT_SPACES]) and normalizers in ([_MARK_SPACES], [_ADD_SPACE, _MARK_SPACES]):
        return _Kind("llama", adds_space=len(normalizers) == 2)
    marking = {"type": "Metaspace", "replacement": _SPACE, "split": False}
    if normalizers or len(splits) != 1 or not marking.items() <= splits[0].items():
        raise _refusal("it splits text in a way that llama.cpp does not know")
    if splits[0]["prepend_scheme"] == "never":
        return _Kind("llama")
    inexact = "llama.cpp adds a space after each added token and before a leading space, where the tokenizer may not"
    return _Kind("llama", adds_space=True, inexact=inexact)


def _steps(part: dict[str, Any] | None, key: str = "pretokenizers") -> list[dict[str, Any]]:
    return [] if part is None else part[key] if part["type"] == "Sequence" else [part]


def _names(step: dict[str, Any]) -> list[str]:
    if step["type"] == "ByteLevel":
        parts = {"a leading space": step["add_prefix_space"], "words": step["use_regex"], "bytes": True}
        return [name for name in parts if parts[name]]
    if step["type"] == "Digits" and step["individual_digits"]:
        return ["digits"]
    # Each known pattern matches all of a text, so to keep only its matches removes nothing.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return [step["pattern"].get("Regex", step["type"])]
    return [step["type"]]


def _refusal(cause: str, remedy: str = "Use") -> InputError:
    return InputError(
        f"llama.cpp cannot match this model's tokenizer exactly: {cause}. Nothing was written. {remedy} --format hf."
    )
