"""Find a model by its name on the Hugging Face Hub: in the cache if it is there, or else by downloading it."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nexa_ds.errors import InputError

_SMALL_FILES = [
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
]


def is_hub_name(source: Path) -> bool:
    """Whether `source` reads as OWNER/NAME. If OWNER is a folder here, or one in the manual, it is a mistyped path."""
    is_local = source.parent.exists() or source.parent.name in ("runs", "models", "corpora", "checkpoints")
    return not is_local and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source)))


def hub_settings(name: str, revision: str | None = None) -> Path:
    """Return the folder that holds the model's config.json. Nothing else is downloaded."""
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(name, "config.json", revision=revision, local_files_only=True)).parent
    with _explained(name):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent


def hub_model(name: str, notify: Callable[[str], None], revision: str | None = None) -> Path:
    """Return the folder that holds the model's settings, tokenizer and safetensors. No code or pickle is downloaded."""
    from huggingface_hub import list_repo_files, snapshot_download

    def has_weights() -> bool:
        files = weight_files(folder)
        return bool(files) and all(map(Path.is_file, files))

    folder = hub_settings(name, revision)
    settings = folder / "tokenizer_config.json"
    is_usable = has_weights() and settings.is_file()
    if is_usable and ((folder / "chat_template.jinja").is_file() or b'"chat_template"' in settings.read_bytes()):
        return folder
    if not is_usable:
        notify(f"Downloading {name} into {folder.parents[2]}")
    with (
        suppress(*([InputError] if is_usable else [])),
        _explained(name),
    ):  # only the Hub knows whether a template is missing
        snapshot_download(name, revision=folder.name, allow_patterns=_SMALL_FILES)
        if not has_weights():  # they come last, and so show that all is there
            snapshot_download(name, revision=folder.name, allow_patterns="model*.safetensors", ignore_patterns="*/*")
        if not has_weights() or not settings.is_file():  # offline, a download ends without an error
            list_repo_files(name, revision=folder.name)
    if not weight_files(folder):
        raise no_safetensors(name)
    return folder


def no_safetensors(source: object) -> InputError:
    return InputError(
        f"{source} has no model.safetensors. Nexa never loads a pickle, such as pytorch_model.bin, since that can run "
        "code. If you trust the model, load it with transformers and call save_pretrained."
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a folder here nor a transformers model on the Hugging Face Hub. Check the spelling. "
            "For a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the client passes on its HTTP library's errors, which share no base class
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(
            f"{name} is not a folder here, is not whole in the Hugging Face cache, and cannot be downloaded "
            f"({cause:.160}). If this node is offline, run `hf download {name}` on one that is not, with HF_HOME on "
            "storage that both see. Or copy the model here, and give its folder."
        ) from None


def weight_files(folder: Path) -> list[Path]:
    """The files that `transformers` would read. Some may be missing."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not index.is_file():
        return sorted(folder.glob("model*.safetensors"))
    try:
        return sorted({folder / Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} does not list the model's files. Copy or download it again.") from None


def no_model(path: Path) -> InputError:
    """Build the error for a path that holds nothing to load."""
    if any(path.glob("pytorch_model*.bin")):
        return no_safetensors(path)
    message = (
        f"{path} holds no usable checkpoint and no exported model. Give the --out of `nexa pretrain` or `nexa export`, "
        "a folder with config.json and model.safetensors, or a Hugging Face name as OWNER/NAME."
    )
    if len(path.parts) == 2 and not path.exists() and path.parent.is_dir():
        message += f" Since {path.parent} is a folder here, this was taken as a path."
    return InputError(message)
