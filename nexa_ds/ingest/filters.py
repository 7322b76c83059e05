"""Find near-duplicates by MinHash, and benchmark questions by word n-grams. Neither minds case or punctuation."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nexa_ds.corpus.sketches import gram_hashes, word_hashes
from nexa_ds.errors import InputError
from nexa_ds.ingest.choices import QUESTION_FIELDS, USUAL_FIELDS, QuestionFields
from nexa_ds.ingest.conversations import MESSAGE_FIELDS, is_messages
from nexa_ds.ingest.fields import OTHER_TEXT_FIELDS, PROMPT_FIELDS, SEQUENCE_FIELDS, TEXT_FIELDS
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.ingest.readers.formats import read_records
from nexa_ds.ingest.records import FieldRecord, UnclearFields, field_key, unclear_field
from nexa_ds.ingest.streams import Broken, open_bytes
from nexa_ds.keys import key64
from nexa_ds.tokenizer.chat import checked_message
from nexa_ds.tokenizer.encoding import Document

_SHINGLE_WORDS, _SHINGLE_RESIDUES = 5, 12
_HASHES, _BANDS = 128, 16  # a band is 4 of the hashes, which as 16-bit numbers make one 64-bit key
_ALIKE = 0.65  # the share of shingles in common. With 2% of words changed it is 0.82; sharing half, at most 0.5
_FEWEST_WORDS = 16  # in shorter documents, a word's difference may be the point
_GRAM_WORDS, _FEWEST_GRAM_WORDS = 13, 4
_QUESTION = ("question.stem", *PROMPT_FIELDS, *QUESTION_FIELDS, "goal", "ctx", "input", "sentence")
_MULTIPLIERS = np.array([key64("minhash", index) % 2**32 | 1 for index in range(_HASHES)], np.uint32)[:, None]


class Screening(NamedTuple):
    """A document's MinHash signature, if it has one, and where the benchmark question that it holds stands."""

    signature: bytes = b""
    question: str = ""


class Screen:
    """What the filters compute for each document, apart from the others and so in any process."""

    def __init__(
        self,
        near_duplicates: bool,
        benchmarks: Sequence[str],
        notify: Callable[[str], None],
        named: QuestionFields = USUAL_FIELDS,
    ) -> None:
        self._signs = near_duplicates
        self._places: dict[int, str] = {}
        self._lengths: set[int] = set()
        for benchmark in benchmarks:
            self._add(benchmark, named, notify)
        self._may_hold = np.zeros(2**24 if benchmarks else 0, bool)  # by a hash's top bits, to spare most lookups
        self._may_hold[np.fromiter(self._places, np.uint64) >> np.uint64(40)] = True

    def __call__(self, document: Document) -> Screening:
        if not self._signs and not self._places:
            return Screening()
        words = word_hashes(document.text)
        return Screening(_signatures(document, words) if self._signs else b"", self._question_in(words))

    def _question_in(self, words: np.ndarray) -> str:
        for length in sorted(self._lengths, reverse=True):
            grams = gram_hashes(words, length)
            for gram in grams[self._may_hold[grams >> np.uint64(40)]].tolist():
                if gram in self._places:
                    return self._places[gram]
        return ""

    def _add(self, benchmark: str, named: QuestionFields, notify: Callable[[str], None]) -> None:
        count = too_short = 0
        for place, question in _questions(benchmark, named):
            count += 1
            words = word_hashes(question)
            too_short += len(words) < _FEWEST_GRAM_WORDS
            # A copy may have lost its hyphens and decimal points, in place of having spaces there.
            for spelling in (words, word_hashes(re.sub(r"[^\w\s]", "", question))):
                if len(spelling) >= _FEWEST_GRAM_WORDS:
                    self._lengths.add(length := min(len(spelling), _GRAM_WORDS))
                    self._places.update(dict.fromkeys(gram_hashes(spelling, length).tolist(), place))
        if count == too_short:
            raise InputError(f"{benchmark} holds no question of {_FEWEST_GRAM_WORDS} words or more. Check the file.")
        if too_short:
            notify(f"{benchmark}: {too_short:,} question(s) of under {_FEWEST_GRAM_WORDS} words are not looked for.")


class NearDuplicates:
    """The signatures of the documents kept so far. They live in the writer's database, and so resume with it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(
            "CREATE TABLE IF NOT EXISTS signatures (signature BLOB, place TEXT);"
            "CREATE TABLE IF NOT EXISTS bands (key INTEGER PRIMARY KEY, owner INTEGER);"
        )

    def earlier_copy(self, signature: bytes, place: str) -> str:
        """Where a kept document that is much alike stands. If there is none, this one is kept from now on."""
        keys = np.frombuffer(signature, "<i8")[:_BANDS].tolist()
        owners = f"SELECT owner FROM bands WHERE key IN ({','.join('?' * _BANDS)})"
        for other, its_place in self._database.execute(f"SELECT * FROM signatures WHERE rowid IN ({owners})", keys):
            if len(other) == len(signature):
                agree = np.frombuffer(other, "<u2") == np.frombuffer(signature, "<u2")
                if agree.reshape(-1, _HASHES).mean(1).min() >= _ALIKE:
                    return its_place
        owner = self._database.execute("INSERT INTO signatures VALUES (?, ?)", (signature, place)).lastrowid
        self._database.execute(f"INSERT OR IGNORE INTO bands VALUES {','.join([f'(?, {owner})'] * _BANDS)}", keys)
        return ""


def _signatures(document: Document, words: np.ndarray) -> bytes:
    """A conversation has two, since many may share a system prompt or a passage: one without these, and its whole."""
    if document.residues:
        return _signature(np.frombuffer(document.text.encode(), np.uint8), _SHINGLE_RESIDUES)
    if not document.messages:
        is_a_formula = (
            len(document.text) < 10_000 and len(document.text.split(maxsplit=1)) == 1 and document.text.isascii()
        )
        return b"" if is_a_formula else _signature(words, _SHINGLE_WORDS)
    own = (
        message["content"].rpartition("\n\n")[2] if message["role"] == "user" else message["content"]
        for message in document.messages
        if message["role"] != "system"
    )
    first = _signature(word_hashes("\n".join(own)), _SHINGLE_WORDS)
    return first and first + _signature(words, _SHINGLE_WORDS)


def _signature(words: np.ndarray, length: int) -> bytes:
    if len(words) < _FEWEST_WORDS:
        return b""
    least = np.full(_HASHES, 2**32 - 1, np.uint32)
    for start in range(0, len(words) - length + 1, 2048):
        shingles = (gram_hashes(words[start : start + 2047 + length], length) >> np.uint64(32)).astype(np.uint32)
        np.minimum(least, (_MULTIPLIERS * shingles).min(1), out=least)
    return ((least * np.uint32(0x9E3779B1)) >> np.uint32(16)).astype("<u2").tobytes()


def _questions(benchmark: str, named: QuestionFields) -> Iterator[tuple[str, str]]:
    """Yield each question of a benchmark with its file and line. In a text file, each line is one."""
    chosen = [field_key(named.question)] if named.question else []
    for source in find_sources([benchmark], lambda message: None, every_split=True):
        if source.format == "archive":
            raise InputError(f"--decontaminate cannot read the archive {source.path}. Unpack it.")
        with open_bytes(source.path) as (stream, _):
            for record in read_records(source, stream, {*chosen, *_QUESTION, *TEXT_FIELDS}, None, lambda text: None):
                try:
                    if isinstance(record, Broken):
                        raise ValueError(record.reason)
                    if source.format == "text":
                        lines = enumerate(record.value.splitlines(), 1)
                        yield from ((f"{source.path}:{line}", text) for line, text in lines if text.strip())
                    else:
                        asked = _asked_in(record.value, chosen)
                        yield from ((f"{source.path}:{record.line}", text) for text in asked)
                except UnclearFields as error:
                    raise InputError(f"{source.path}:{record.line}: {error}.") from None
                except ValueError as error:
                    raise InputError(f"{source.path}:{record.line}: {error}. Repair the benchmark's file.") from None


def _asked_in(value: Any, chosen: list[str]) -> list[str]:
    if not isinstance(value, dict):
        return [str(value)]
    record = FieldRecord(value)
    others = (*MESSAGE_FIELDS, *TEXT_FIELDS, *SEQUENCE_FIELDS, *OTHER_TEXT_FIELDS)
    if not (names := record.present(chosen) or record.present(_QUESTION) or record.present(others)):
        raise unclear_field(value, "no field is called question, prompt or text", "--question-field")
    if len(names) > 1 and "input" in names and (extra := record.text("input")):  # the instruction may be any record's
        return [f"{record.text(names[0])} {extra}", *([extra] if len(extra.split()) >= _FEWEST_GRAM_WORDS else [])]
    asked = record.take(names[0])
    if is_messages(asked):
        return [message["content"] for message in map(checked_message, asked) if message["role"] == "user"]
    return [record.text(names[0])]
