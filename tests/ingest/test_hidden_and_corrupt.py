"""What a workbook hides, and what fails its checksum, is not trained on."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from papers import Made, packed, write

from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import find_sources

TEXTS = [f"Dose {number}: {random.Random(number).randbytes(100).hex()}" for number in range(3000)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def read(folder, files, skip_broken=False):
    sources = find_sources([str(write(folder, files) / name) for name in files], print)
    return [entry for own in EntryReader(Reading(skip_broken=skip_broken), {}).each(sources, 1) for entry in own]


def texts(entries):
    return [entry.document.text for entry in entries if entry.document]


def saved(book):
    book.save(out := io.BytesIO())
    return out.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def stored(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def changed(content):
    assert b"Dose 7:" in content
    return content.replace(b"Dose 7:", b"Dose 8:")


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :]


def changed_workbook():
    with zipfile.ZipFile(io.BytesIO(saved(workbook([["text", "dose"], *([text, 7777] for text in TEXTS)])))) as book:
        return stored({name: book.read(name) for name in book.namelist()}).replace(b">7777<", b">8888<", 1)


CORRUPT = {
    "a.jsonl.gz": lambda: changed(gzip.compress(LINES, 0)),
    "a.jsonl.bz2": lambda: flipped(bz2.compress(LINES, 1), -3),
    "a.jsonl.xz": lambda: flipped(lzma.compress(LINES), -28),
    "a.jsonl.zst": lambda: flipped(zstandard.ZstdCompressor(write_checksum=True).compress(LINES), -2),
    "a.zip": lambda: changed(stored({"a.txt": "Sound.", "b.jsonl": LINES})),
    "a.tar.gz": lambda: changed(gzip.compress(packed("", {"a.jsonl": LINES}), 0)),
    "a.tar.xz": lambda: flipped(packed("xz", {"a.jsonl": LINES}), 200_000),
    "a.tar.bz2": lambda: flipped(bz2.compress(packed("", {"a.jsonl": LINES}), 1), 200_000),
    "inner.zip": lambda: stored({"a.jsonl.gz": changed(gzip.compress(LINES, 0))}),
    "a.xlsx": changed_workbook,
}


@pytest.mark.parametrize("name", CORRUPT)
def test_a_file_that_fails_its_checksum_is_left_out_whole(tmp_path, name):
    entries = read(tmp_path, {name: CORRUPT[name](), "z.txt": "Sound too."}, skip_broken=True)
    assert [entry.kind for entry in entries] == ["damaged", "document"] and texts(entries) == ["Sound too."]


def test_a_job_that_stopped_at_a_checksum_resumes_without_the_file(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("nexa_ds.ingest.prepare._COMMIT_SECONDS", 0)
    monkeypatch.setattr("nexa_ds.ingest.batches._BATCH_CHARS", 2**13)
    folder = write(tmp_path / "in", {"a.txt": "Sound.", "b.jsonl.gz": CORRUPT["a.jsonl.gz"]()})
    with pytest.raises(InputError, match="CRC"):
        Made(folder, tmp_path / "out", tokenizer=corpus)
    assert Made(folder, tmp_path / "out", tokenizer=corpus, skip_broken=True).texts == ["Sound."]


@pytest.mark.parametrize(
    "content", [gzip.compress(LINES)[:-9000], gzip.compress(LINES) + b"stray"], ids=["cut", "long"]
)
def test_a_file_that_is_cut_short_or_runs_on_keeps_its_start(tmp_path, content):
    entries = read(tmp_path, {"a.jsonl.gz": content}, skip_broken=True)
    assert entries[-1].kind == "damaged" and len(entries) > 2000 and texts(entries) == TEXTS[: len(entries) - 1]


def test_a_parquet_page_that_fails_its_checksum_is_not_read(tmp_path):
    table = pyarrow.table({"text": TEXTS})
    pyarrow.parquet.write_table(table, out := io.BytesIO(), compression="none", write_page_checksum=True)
    assert [entry.kind for entry in read(tmp_path, {"a.parquet": changed(out.getvalue())}, True)] == ["damaged"]


def test_hidden_sheets_rows_and_columns_are_left_out_with_a_notice(tmp_path):
    header = ["question", "answer", "context", "reasoning", "split"]
    book = workbook([["A title"], header, *([f"Q{n}", f"A{n}", "SECRET", "SECRET", "train"] for n in range(3))])
    book.active.append(["Q3", "A3", "SECRET", "SECRET", "test"])
    book.active.row_dimensions[4].hidden = book.active.row_dimensions[99].hidden = True
    book.active.column_dimensions.group("C", "E", hidden=True)
    for state in ("hidden", "veryHidden"):
        (sheet := book.create_sheet(state)).sheet_state = state
        sheet.append(["text"])
        sheet.append(["SECRET"])
    entries = read(tmp_path, {"a.xlsx": saved(book)})
    assert texts(entries) == [f"User:\nQ{n}\nAssistant:\nA{n}" for n in (0, 2, 3)]
    assert [entry.document.split for entry in entries if entry.document] == ["train", "train", "test"]
    said = " ".join(entry.text for entry in entries if entry.kind == "notice")
    for hidden in (
        "sheet 'hidden'",
        "sheet 'veryHidden'",
        "column(s) context, reasoning of",
        "1 hidden or filtered row",
    ):
        assert said.count(hidden) == 1


def test_a_workbook_whose_only_text_is_hidden_says_so(tmp_path, corpus, capsys):
    book = workbook([["id", "text"], [1, "SECRET"]])
    book.active.column_dimensions["B"].hidden = True
    folder = write(tmp_path / "in", {"a.xlsx": saved(book), "b.txt": "Sound."})
    assert Made(folder, tmp_path / "out", tokenizer=corpus).texts == ["Sound."]
    assert "hidden column(s) text" in capsys.readouterr().out
