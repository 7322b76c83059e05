"""Find a model by its name on the Hugging Face Hub: in the cache if it is there, or else by downloading it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nexa_ds.errors import InputError

_SMALL_FILES = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


def _is_hub_name(source: Path) -> bool:
    """Whether `source` reads as OWNER/NAME. With a folder OWNER here, it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))) and not source.parent.exists()


def _hub_settings(name: str) -> Path:
    """Return the folder that holds the model's config.json. Nothing else is downloaded."""
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(name, "config.json", local_files_only=True)).parent
    with _explained(name):
        return Path(hf_hub_download(name, "config.json")).parent


def _hub_model(name: str, notify: Callable[[str], None]) -> Path:
    """Return the folder that holds the model's settings, tokenizer and safetensors. No code or pickle is downloaded."""
    from huggingface_hub import snapshot_download

    from nexa_ds.checkpoint.stock_weights import _weight_files

    folder = _hub_settings(name)
    if not (weights := _weight_files(folder)) or not all(map(Path.is_file, [*weights, folder / "tokenizer.json"])):
        notify(f"Downloading {name} into {folder.parents[2]}")
        with _explained(name):
            for files in (_SMALL_FILES, ["model*.safetensors"]):  # the weights come last, and so show that all is there
                snapshot_download(name, revision=folder.name, allow_patterns=files, ignore_patterns="*/*")
    if not _weight_files(folder):
        raise _no_safetensors(name)
    return folder


def _no_safetensors(source: object) -> InputError:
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
