"""The words in a file's name: a domain's, a split's and a shard's number."""

import re
import unicodedata
from pathlib import Path

from nexa_ds.config.nexa_section import domain_name
from nexa_ds.corpus.formats import _plain

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
SHARD_NUMBER = re.compile(r"((^|[-_. ])(part|shard|chunk)?[-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)+$")


def _label(text: str) -> str:
    return domain_name(unicodedata.normalize("NFC", text))


def own_name(path: Path) -> str:
    """A file's name in lower case, without its suffixes and its shard's number."""
    return SHARD_NUMBER.sub("", _plain(path).stem)
