"""Train or load a tokenizer, and keep it beside a corpus, a checkpoint or an export."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Regex, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

from nexa_ds.corpus.chat import CHAT_TEMPLATE, response_template
from nexa_ds.errors import InputError
from nexa_ds.files import write_json, write_text

END_TOKEN = "<|endoftext|>"
_USUAL_END_TOKENS = (END_TOKEN, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    """A Hugging Face `tokenizers` definition that inserts no special tokens, and its end-of-document token."""

    definition: str
    end_token: str
    templates: str = field(default="", compare=False)  # for chat, as JSON, if not those of `corpus/chat.py`

    @property
    def _template(self) -> dict[str, Any]:
        today = {"chat_template": CHAT_TEMPLATE, "response_template": response_template(self.end_token)}
        return json.loads(self.templates) if self.templates else today

    @cached_property
    def backend(self) -> Backend:
        backend = Backend.from_str(self.definition)
        backend.encode_special_tokens = True  # a special token's spelling in a text stays text
        return backend

    @cached_property
    def end_id(self) -> int:
        return self.backend.get_vocab(with_added_tokens=True)[self.end_token]

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab(with_added_tokens=True).values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and end token, independent of how the library serialises them."""
        meaning = [sorted(self.backend.get_vocab(with_added_tokens=True).items()), self.end_token]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(one) for one in ids if one != self.end_id], skip_special_tokens=False)

    def save(self, directory: Path, context: int | None = None) -> None:
        """Write the files that `AutoTokenizer` loads."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.end_token,
            "pad_token": self.end_token,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._template,
        }
        write_text(directory / "tokenizer.json", self.definition)
        write_json(directory / "tokenizer_config.json", settings | ({"model_max_length": context} if context else {}))


def train_tokenizer(texts: Iterable[str], vocab_size: int, residues: bool = False) -> Tokenizer:
    """Train a byte-level BPE with one token per digit. With `residues`, runs of capitals get one token per letter."""
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    if residues:
        splits.insert(0, pre_tokenizers.Split(Regex("[A-Z](?=[A-Z])"), "isolated"))
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend.to_str(), END_TOKEN)


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """Load a tokenizer.json, a folder that holds one (a corpus, a run, a model) or a Hugging Face name."""
    path = Path(name_or_path).expanduser()
    file = path if path.is_file() else path / "tokenizer.json"
    try:
        if file.is_file():
            backend, settings = Backend.from_file(str(file)), file.with_name("tokenizer_config.json")
            end = json.loads(settings.read_bytes()).get("eos_token") if settings.is_file() else None
            end = end["content"] if isinstance(end, dict) else end
        else:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(str(name_or_path))
            backend, end = loaded.backend_tokenizer, loaded.eos_token
    except Exception as error:  # tokenizers raises the bare class
        raise InputError(
            f"Cannot load the tokenizer {name_or_path}: {str(error).strip().splitlines()[0]}\n"
            "Give a Hugging Face name, a tokenizer.json, or a folder that holds one."
        ) from error
    end = end or next((token for token in _USUAL_END_TOKENS if backend.token_to_id(token) is not None), END_TOKEN)
    if backend.token_to_id(end) is None:
        backend.add_special_tokens([end])
    definition = json.loads(backend.to_str()) | {"post_processor": None, "truncation": None, "padding": None}
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None
    return Tokenizer(Backend.from_str(json.dumps(definition)).to_str(), end)


def _saved_tokenizer(folder: Path) -> Tokenizer:
    """Load the tokenizer of a corpus, checkpoint or export, with the chat template that was saved there."""
    tokenizer, settings, jinja = (
        load_tokenizer(folder),
        folder / "tokenizer_config.json",
        folder / "chat_template.jinja",
    )
    saved = json.loads(settings.read_bytes()) if settings.is_file() else {}
    if jinja.is_file():  # where transformers saves it
        saved["chat_template"] = jinja.read_text("utf-8")
    templates = {key: saved[key] for key in ("chat_template", "response_template") if key in saved}
    return replace(tokenizer, templates=json.dumps(templates)) if templates else tokenizer
