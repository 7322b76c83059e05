"""Read a tokenizer's files. Those that Nexa did not write are read by `transformers`, so that they mean the same."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend

from nexa_ds.arguments import split_step
from nexa_ds.errors import InputError

TOKEN_ROLES = ("bos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
TEMPLATES = ("chat_template", "response_template")
STOPS = "nexa_stop_tokens"
_WRITTEN = {
    *(*TOKEN_ROLES, *TEMPLATES, STOPS, "eos_token", "tokenizer_class", "add_prefix_space"),
    *("clean_up_tokenization_spaces", "model_input_names", "model_max_length"),
}
_GENERATION = ("generation_config.json", "config.json")  # the first that exists holds
_READ_BY_STOCK = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


def read_tokenizer(source: str | Path) -> tuple[Backend, dict[str, Any]]:
    """Return the tokenizer, and its named tokens and templates under their keys in tokenizer_config.json."""
    path = split_step(Path(source).expanduser())[0]
    file = path if path.is_file() else path / "tokenizer.json"
    try:
        if not file.is_file():
            return _read_by_stock(str(path))
        settings = _json_in(file.with_name("tokenizer_config.json"))
        if file.name == "tokenizer.json" and settings and not _is_plain(file.parent, settings):
            return _read_by_stock(str(file.parent))
        backend = Backend.from_file(str(file))
        for role in ("eos_token", *TOKEN_ROLES):
            if isinstance(settings.get(role), dict):
                settings[role] = settings[role]["content"]
        if file.with_name("chat_template.jinja").is_file():
            settings["chat_template"] = file.with_name("chat_template.jinja").read_text("utf-8")
        return backend, _with_stops(backend, settings, file.parent)
    except Exception as error:  # tokenizers raises the bare class
        raise InputError(
            f"Cannot load the tokenizer {source}: {(str(error).strip() or repr(error)).splitlines()[0]}\n"
            "Give a Hugging Face name, a tokenizer.json, or a folder that holds one."
        ) from error


def _is_plain(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether tokenizer.json says all about how text is split. Importing `transformers` takes seconds."""
    is_generic = settings.get("tokenizer_class") == "PreTrainedTokenizerFast"
    return is_generic and settings.keys() <= _WRITTEN and not any((folder / name).exists() for name in _READ_BY_STOCK)


def _read_by_stock(source: str) -> tuple[Backend, dict[str, Any]]:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False) <= len(loaded.all_special_tokens):
        raise ValueError("it has no tokenizer.json")  # transformers makes an empty one up
    if loaded.split_special_tokens:
        raise ValueError("it sets split_special_tokens, under which a server spells out the chat template's markers")
    settings = loaded.special_tokens_map | {STOPS: loaded.init_kwargs.get(STOPS)}
    settings |= {key: getattr(loaded, key, None) for key in TEMPLATES}
    if isinstance(named := settings["chat_template"], dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
    backend = Backend.from_str(loaded.backend_tokenizer.to_str())
    if not (folder := Path(source)).is_dir():
        optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = [cached_file(source, name, **optional) for name in _GENERATION]
        folder = Path(next(filter(None, found), source)).parent
    if backend.token_to_id(settings.get("image_token", "")) == _json_in(folder / "config.json").get("vocab_size", -1):
        definition = json.loads(backend.to_str())  # Gemma 3's text-only models have no embedding for this last token
        definition["added_tokens"].pop()
        backend, settings["image_token"] = Backend.from_str(json.dumps(definition)), None
    return backend, _with_stops(backend, settings, folder)


def _with_stops(backend: Backend, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add the other tokens at which the model in `folder` ends a reply, and drop what is unset."""
    generation: dict[str, Any] = next(filter(None, (_json_in(folder / name) for name in _GENERATION)), {})
    ids = generation.get("eos_token_id")
    stops = [backend.id_to_token(one) for one in (ids if isinstance(ids, list) else [ids]) if one is not None]
    stops = [token for token in stops if token and token != settings.get("eos_token")]
    return {key: value for key, value in (settings | {STOPS: settings.get(STOPS) or stops}).items() if value}


def _json_in(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}
