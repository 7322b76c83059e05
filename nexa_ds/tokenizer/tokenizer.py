"""Train or load a tokenizer, and keep it beside a corpus, a checkpoint or an export."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from nexa_ds.errors import InputError
from nexa_ds.storage.files import write_json, write_text
from nexa_ds.tokenizer.chat import CHAT_TEMPLATE, ChatTemplate, render, response_template
from nexa_ds.tokenizer.files import STOPS, TEMPLATES, TOKEN_ROLES, read_tokenizer

END_TOKEN = "<|endoftext|>"
_USUAL_END_TOKENS = (END_TOKEN, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
PIECE_CHARS = 2**17
_MAX_PROMPT_CHARS = 2**21
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")
_LONG_RUN = re.compile(r"((?<!\S)\S{1000}(?=\S)|(?<!\s)\s{1000}(?=\s))(?:\S+|\s+)")  # training is quadratic in these


@dataclass(frozen=True)
class Tokenizer:
    """A Hugging Face `tokenizers` definition, which inserts at most a start token, and its end-of-document token.

    Control tokens give a text its structure: the start and end tokens, padding, and the chat template's markers. Their
    spelling in a document or a prompt stays text. Every other added token is one token there, as it is in a server.
    """

    definition: str
    end_token: str
    templates: str = field(default="", compare=False)  # for chat, as JSON, if not those of `tokenizer/chat.py`
    roles: str = field(default="{}", compare=False)  # as JSON: bos_token and the like, and the tokens that end a reply

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own backend, whose handling of special tokens is not pickled."""
        return {key: value for key, value in vars(self).items() if key not in ("backend", "served", "chat_template")}

    @property
    def _template(self) -> dict[str, Any]:
        own = ("{{ bos_token }}" if self.start_ids else "") + CHAT_TEMPLATE
        today = {"chat_template": own, "response_template": response_template(self.end_token)}
        saved = json.loads(self.templates or "{}")
        return saved if saved.get("chat_template") else today

    @cached_property
    def chat_template(self) -> ChatTemplate:
        text = self._template["chat_template"]
        if isinstance(text, list):  # several, by name
            text = next((one for one in text if one["name"] == "default"), text[0])["template"]
        added = [token.content for token in self.served.get_added_tokens_decoder().values()]
        return ChatTemplate(text, self.named_tokens, (*added, self.end_token))

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        named = {role: token for role, token in json.loads(self.roles).items() if role != STOPS}
        return {"eos_token": self.end_token, "pad_token": self.end_token} | named

    @cached_property
    def served(self) -> Backend:
        """The tokenizer as a server runs it, for the chat template's text."""
        return Backend.from_str(self.definition)

    @cached_property
    def content_tokens(self) -> list[str]:
        """The tokens that are marked special, but are not control tokens."""
        control = {*self.named_tokens.values(), *json.loads(self.roles).get(STOPS, ())}
        control |= {*map(self.served.id_to_token, self.start_ids), getattr(self.served.model, "unk_token", None)}
        special = [token.content for token in self.served.get_added_tokens_decoder().values() if token.special]
        return [token for token in special if token not in control and not self.chat_template.mentions(token)]

    @cached_property
    def backend(self) -> Backend:
        definition, content = json.loads(self.definition), set(self.content_tokens)
        for token in definition["added_tokens"]:
            token["special"] &= token["content"] not in content
        backend = Backend.from_str(json.dumps(definition))
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def end_id(self) -> int:
        return self.id_of(self.end_token)

    def id_of(self, token: str) -> int:
        if (found := self.served.token_to_id(token)) is None:
            raise InputError(
                f"The tokenizer names the token {token!r}, but does not have it. Mend tokenizer_config.json."
            )
        return found

    @cached_property
    def start_ids(self) -> list[int]:
        return self.served.encode("").ids

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply."""
        tokens = [
            self.end_token,
            *json.loads(self.roles).get(STOPS, ()),
            self.chat_template.turn_end() or self.end_token,
        ]
        return list(dict.fromkeys(map(self.id_of, tokens)))

    @cached_property
    def size(self) -> int:
        return max(self.served.get_vocab(with_added_tokens=True).values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and end token, independent of how the library serialises them."""
        meaning = [sorted(self.served.get_vocab(with_added_tokens=True).items()), self.end_token]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        kept = [int(one) for one in ids if one != self.end_id and one not in self.start_ids]
        return self.backend.decode(kept, skip_special_tokens=False)

    def prompt_ids(self, text: str) -> list[int]:
        """Encode the beginning of a document. Never empty, since a model needs a token to go on from."""
        return self.start_ids + self.encode(text) or [self.end_id]

    def chat_ids(self, messages: Sequence[dict[str, str]], thinks: bool = True) -> list[int]:
        """Encode a conversation, up to where the assistant's reply begins."""
        if not self.chat_template.is_nexas:
            text = self.chat_template.render(messages, asks=True, thinks=thinks)
            return self.served.encode(text, add_special_tokens=False).ids
        texts = [span.text for span in render([*messages, {"role": "assistant", "content": ""}])]
        if self.chat_template.ends_only_the_last:
            return self.encode("".join(texts))
        exchanges = (context + reply for context, reply in zip(texts[::2], texts[1::2], strict=True))
        return [one for text in exchanges for one in (*self.encode(text), self.end_id)][:-1]

    def decode_after_text(self, ids: Iterable[int]) -> str:
        """Decode tokens that go on from others. Some decoders drop the space that a text begins with."""
        letter = self.encode("a")
        return self.decode([*letter, *ids])[len(self.decode(letter)) :]

    def save(self, directory: Path, context: int | None = None) -> None:
        """Write the files that `AutoTokenizer` loads."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.named_tokens,
            **json.loads(self.roles),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._template,
        }
        if extra := {
            role: token for role, token in self.named_tokens.items() if role not in (*TOKEN_ROLES, "eos_token")
        }:
            settings["extra_special_tokens"] = extra
        if getattr(self.served.pre_tokenizer, "add_prefix_space", False):  # transformers 4 would turn it off
            settings["add_prefix_space"] = True
        write_text(directory / "tokenizer.json", self.definition)
        write_json(directory / "tokenizer_config.json", settings | ({"model_max_length": context} if context else {}))


def check_prompt(text: str) -> None:
    """Refuse a prompt before it is encoded, which takes 200 bytes a character."""
    if len(text) > _MAX_PROMPT_CHARS:
        raise InputError(f"A prompt has {len(text):,} characters, and the limit is {_MAX_PROMPT_CHARS:,}. Shorten it.")
    if stray := re.search("[\ud800-\udfff]", text):
        raise InputError(f"A prompt is not UTF-8, at character {stray.start() + 1:,}. Convert it, such as with iconv.")


def text_pieces(text: str) -> Iterator[str]:
    """Cut a long text, since `tokenizers` needs 200 bytes a character. A cut between two words changes no token."""
    start = 0
    while len(text) - start > PIECE_CHARS:
        limit = start + PIECE_CHARS
        cut = _BETWEEN_WORDS.search(text, limit - PIECE_CHARS // 2, limit)
        yield text[start : (end := cut.start() if cut else limit)]
        start = end
    yield text[start:]


def train_tokenizer(texts: Iterable[str], vocab_size: int, residues: bool = False) -> Tokenizer:
    """Train a byte-level BPE with one token per digit. With `residues`, runs of capitals get one token per letter."""
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    # Needed in training alone, so that no merge joins two capitals. llama.cpp knows `splits`, but not this.
    capitals = [pre_tokenizers.Split(Regex("(?<=[A-Z])[A-Z]"), "merged_with_next")] if residues else []
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*capitals, *splits])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator((piece for text in texts for piece in text_pieces(_LONG_RUN.sub(r"\1", text))), trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return Tokenizer(backend.to_str(), END_TOKEN)


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """Load a tokenizer.json, a folder that holds one (a corpus, a run, a model) or a Hugging Face name.

    It keeps its start token, added tokens and chat template.
    """
    backend, settings = read_tokenizer(name_or_path)
    usual = (token for token in _USUAL_END_TOKENS if backend.token_to_id(token) is not None)
    end = settings.get("eos_token") or next(usual, END_TOKEN)
    if backend.token_to_id(end) is None:
        backend.add_special_tokens([end])
    backend.no_truncation()
    backend.no_padding()
    probe = backend.encode("a")
    start = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    definition = json.loads(backend.to_str()) | {"post_processor": None}
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None
    backend = Backend.from_str(json.dumps(definition))
    if start:  # and no end token, which `prepare` adds itself
        tokens = probe.tokens[: len(start)]
        special = [{"id": "start", "ids": start, "tokens": tokens}]
        backend.post_processor = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", special)
        settings.setdefault("bos_token", "".join(tokens))
    templates = {key: settings[key] for key in TEMPLATES if key in settings}
    named = [key for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)]
    roles = {key: settings[key] for key in (*named, STOPS) if key in settings and key != "eos_token"}
    return Tokenizer(backend.to_str(), end, json.dumps(templates) if templates else "", json.dumps(roles))
