"""Read a corpus's manifest, and check that corpora belong together and were encoded as a model reads."""

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from xxhash import xxh3_64_intdigest

from nexa_ds.corpus.blocks import DamagedCorpus
from nexa_ds.errors import InputError
from nexa_ds.tokenizer.chat import CHAT_TEMPLATE, FIRST_TEMPLATE
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
MAX_PARTS = 100_000
CHECKSUMS = "checksums.bin"
CHECKSUM_HEADER = struct.Struct("<8s3Q")  # a mark, and the checksums of the manifest and the tokenizer's two files
CHECKSUM_MARK = b"nexasum1"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_Size = Annotated[int, Field(ge=0, lt=2**60)]
_PROBE = " The  DNA of E. coli has 4,641,652 bp;\n\n1. it's\t x² ≤ 10⁻³ Å, CAFE\u0301 ﬁt 酶  42 \\frac{a}{b}!\r\n"


class _Fields(BaseModel):
    """A field with a default is one that a corpus may lack, as those of earlier releases do."""

    model_config = ConfigDict(strict=True)


class ShardEntry(_Fields):
    shard: Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]  # a name in the corpus's own folder
    documents: _Size
    tokens: _Size
    identity: str = ""  # where it is recorded, so are the two flags
    conversations: bool = False
    masked: bool = False  # some token is not trained on
    passages: _Size = 0  # how many of its documents are cut from those in training


class _DomainEntry(_Fields):
    train: ShardEntry
    validation: ShardEntry


class CorpusManifest(_Fields):
    documents: _Size
    tokens: _Size
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]
    tokenizer_fingerprint: str
    encoding_fingerprint: str = ""
    job: str = ""  # what the parts of one corpus have in common
    vocab_size: _Size
    dtype: Literal["<u2", "<u4"]
    part: _Size
    parts: Annotated[int, Field(gt=0, le=MAX_PARTS)]
    domains: dict[str, _DomainEntry]
    test: dict[str, ShardEntry] = {}
    dropped: dict[str, dict[str, _Size]]
    checksums: bool = False
    sketches: bool = False
    dialogues: bool = False  # a conversation has several replies
    filters: dict[str, Any] | None = None
    unused_fields: list[str] = []

    @property
    def shards(self) -> list[ShardEntry]:
        """Those that hold text, in the order of their checksums."""
        entries = [shard for _, entry in sorted(self.domains.items()) for shard in (entry.train, entry.validation)]
        return [shard for shard in (*entries, *dict(sorted(self.test.items())).values()) if shard.tokens]


def read_corpus_manifest(path: Path) -> CorpusManifest:
    """Read and check a manifest. Its `checksums` says whether the corpus has any."""
    file, header = path / "manifest.json", _header_of(path)
    try:
        manifest = json.loads(file.read_bytes())
        if header and header[:2] != (CHECKSUM_MARK, manifest_sum(manifest)):
            if header != _header_of(path):  # replaced just now
                return read_corpus_manifest(path)
            raise DamagedCorpus.at(file, f"does not match {CHECKSUMS}")
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has corpus format {manifest['format_version']}. Upgrade Nexa to read it.")
        found = CorpusManifest.model_validate(manifest)
    except ValidationError as error:
        place, value = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["input"]
        cause = "names a file outside the corpus" if place.endswith(".shard") else "is missing or wrong"
        raise DamagedCorpus.at(file, f"is not a corpus manifest: {place} {cause} ({value!r:.60})") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCorpus.at(file, f"is not a corpus manifest ({error!r:.200})") from None
    if found.checksums and not header:
        raise DamagedCorpus.at(path / CHECKSUMS, "is missing")
    return found.model_copy(update={"checksums": bool(header)})


def _header_of(path: Path) -> tuple[Any, ...]:
    try:
        with open(path / CHECKSUMS, "rb") as file:
            return CHECKSUM_HEADER.unpack(file.read(CHECKSUM_HEADER.size).ljust(CHECKSUM_HEADER.size, b"\0"))
    except FileNotFoundError:
        return ()


def manifest_sum(manifest: Any) -> int:
    return xxh3_64_intdigest(json.dumps(manifest, sort_keys=True).encode())


def tokenizer_sums(path: Path) -> list[int]:
    return [
        xxh3_64_intdigest(file.read_bytes() if file.is_file() else b"") for file in map(path.joinpath, TOKENIZER_FILES)
    ]


def check_tokenizer_files(path: Path) -> None:
    for name, found, recorded in zip(TOKENIZER_FILES, tokenizer_sums(path), _header_of(path)[2:], strict=False):
        if found != recorded:
            raise DamagedCorpus.at(path / name, f"does not match {CHECKSUMS}")


def check_parts(parts: Sequence[tuple[Path, CorpusManifest]]) -> None:
    """Parts belong together by their `job`. Where that is not recorded, each number must come equally often."""
    corpora: dict[tuple[str, int], list[tuple[Path, int]]] = {}
    for path, manifest in parts:
        if manifest.tokenizer_fingerprint != parts[0][1].tokenizer_fingerprint:
            raise InputError(
                f"{path} and {parts[0][0]} have different tokenizers. Prepare one again with --tokenizer {parts[0][0]}"
            )
        corpora.setdefault((manifest.job, manifest.parts), []).append((path, manifest.part))
    for (_, count), members in corpora.items():
        copies, folders = Counter(part for _, part in members), Counter(path.parent for path, _ in members)
        if missing := [part for part in range(count) if copies[part] < max(copies.values())]:
            path = min((path for path, _ in members), key=lambda path: folders[path.parent])
            raise InputError(
                f"{path} is one of {count} parts, and {missing[:100]} are missing, or another is there twice. Prepare "
                "each from the same files with the same flags, and pass the folder that holds them all."
            )


def _encoding_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """What decides a document's ids besides the vocabulary, which is all that `Tokenizer.fingerprint` covers."""
    return {
        "start token": tokenizer.start_ids,
        "chat template": tokenizer.chat_template.text,
        "way of splitting text": tokenizer.encode(_PROBE),
    }


def encoding_fingerprint(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(_encoding_of(tokenizer)).encode()).hexdigest()


def encoding_difference(part: Path, manifest: CorpusManifest, tokenizer: Tokenizer, is_new_model: bool = False) -> str:
    """Name what a corpus has another of than `tokenizer`, or return "".

    A corpus without the record spelled all special tokens out. Only a model that has not trained on one minds that.
    """
    if manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        return "tokenizer"
    if manifest.encoding_fingerprint == encoding_fingerprint(tokenizer):
        return ""
    own, wanted = _encoding_of(load_tokenizer(part)), _encoding_of(tokenizer)
    if not manifest.dialogues:  # Nexa's two templates agree on a single exchange
        for encoding in (own, wanted):
            encoding["chat template"] = encoding["chat template"].replace(FIRST_TEMPLATE, CHAT_TEMPLATE)
    if different := [key for key in wanted if own[key] != wanted[key]]:
        return " and ".join(different)
    spells_tokens_out = not manifest.encoding_fingerprint and tokenizer.content_tokens
    return "encoding of added tokens" if is_new_model and spells_tokens_out else ""


def check_alike(parts: Sequence[tuple[Path, CorpusManifest]]) -> None:
    """Raise unless corpora with one vocabulary were also encoded alike. Those with equal records are not opened."""
    kinds = {(manifest.encoding_fingerprint, manifest.dialogues): (path, manifest) for path, manifest in parts[::-1]}
    (first, _), *others = sorted(kinds.values(), key=lambda part: not part[1].dialogues)
    for path, manifest in others:
        if difference := encoding_difference(path, manifest, load_tokenizer(first)):
            raise InputError(f"{path} has another {difference} than {first}. Prepare it again with --tokenizer {first}")
