"""Files as people save them give the clean corpus, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading, read_file
from nexa_ds.ingest.fields import Fields
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.ingest.streams import MAX_RECORD_CHARS

CLEAN = [
    ('Ångström’s law, "quoted";\n\nsecond paragraph', "physics"),
    ("x" * 200_000, "biology"),
    ("café <|endoftext|>", "physics"),
]
RECORDS = [{"text": text, "domain": domain} for text, domain in CLEAN]
TEXT = "# Café\n\nÅngström’s law.\nNext line."


def table(delimiter=",", header=("text", "domain"), rows=CLEAN):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def columnar(kind):
    out, rows = io.BytesIO(), pyarrow.Table.from_pylist(RECORDS)
    with {"parquet": pyarrow.parquet.ParquetWriter, "file": pyarrow.ipc.new_file, "stream": pyarrow.ipc.new_stream}[
        kind
    ](out, rows.schema) as writer:
        writer.write_table(rows)
    return out.getvalue()


LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXTUAL = {
    "a.jsonl": (LINES, CLEAN),
    "lines.json": (LINES, CLEAN),
    "array.json": (json.dumps(RECORDS, ensure_ascii=False) + "\n", CLEAN),
    "pretty.json": (json.dumps(RECORDS, ensure_ascii=False, indent=2) + "\n", CLEAN),
    "a.csv": (table(), CLEAN),
    "A.TSV": (table("\t"), CLEAN),
    "semicolons.csv": ("sep=;\n" + table(";"), CLEAN),
    "titled.csv": ("Corpus, 2026\n,\n\n" + table() + ",\n\n", CLEAN),
    "shouting.csv": (
        table(header=(" Text ", "DOMAIN"), rows=[(text, f" {domain.upper()} ") for text, domain in CLEAN]),
        CLEAN,
    ),
    **{f"a.{suffix}": (TEXT + "\n", [(TEXT, "a")]) for suffix in ("txt", "md", "tex")},
    "a.fasta": (">sp|P1 é\nMKV\nlaa\n\n>P2\nACGT\n", [("MKVLAA", "a"), ("ACGT", "a")]),
}
SAVINGS = {
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
    },
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
    "blank-lines": lambda text: f"\n{text}\n\n".encode(),
}
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
BINARY = {"a.parquet": columnar("parquet"), "file.arrow": columnar("file"), "stream.arrow": columnar("stream")}


def read(path, content, skip_broken=False, encoding=None, **fields):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    reading = Reading(Fields(**fields), encoding, skip_broken)
    return [
        (one.text, one.domain) if hasattr(one, "text") else one.line
        for one, *_ in read_file(find_sources([str(path)], print)[0], reading, print, None)
    ]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TEXTUAL)
def test_resaved_files(tmp_path, name, saving):
    text, expected = TEXTUAL[name]
    assert read(tmp_path / name, SAVINGS[saving](text)) == expected


@pytest.mark.parametrize("suffix", ["", *PACKERS])
@pytest.mark.parametrize("name", [*BINARY, "a.jsonl", "array.json", "a.csv", "a.fasta"])
def test_compressed_files_whole_and_cut_off(tmp_path, name, suffix):
    content, expected = (BINARY[name], CLEAN) if name in BINARY else (TEXTUAL[name][0].encode(), TEXTUAL[name][1])
    if suffix:
        content = PACKERS[suffix](content[:9]) + PACKERS[suffix](content[9:])  # two members, as parallel packers write
    assert read(tmp_path / f"{name}{suffix}", content) == expected
    if suffix or name not in ("a.fasta", "a.csv"):
        with pytest.raises(InputError, match=re.escape(name)):
            read(tmp_path / f"{name}{suffix}", content[:-12])


@pytest.mark.parametrize(
    ("record", "fields", "expected"),
    [
        ({"text": "t", "meta": {"pile_set_name": "PubMed Central"}}, {}, ("t", "pubmed central")),
        ({"text": "t", "meta": {"redpajama_set_name": "RedPajamaArXiv"}}, {}, ("t", "redpajamaarxiv")),
        (
            {"text": "t", "metadata": {"fields": ["Biology", "x"]}},
            {"domain_field": "metadata.fields"},
            ("t", "biology"),
        ),
        (
            {"title": "T", "abstract": "a", "categories": "hep-ph math.CO"},
            {"text": ["title", "abstract"]},
            ("T\n\na", "hep-ph"),
        ),
        ({"Content": "t", "domain": None}, {}, ("t", "unlabelled")),
        ({"content": "t"}, {}, ("t", "papers")),
        ({"Sequence": "mk v*"}, {}, ("MKV*", "papers")),
        ({"Instruction": "q", "Input": "i", "Output": "a"}, {}, ("User:\nq\n\ni\nAssistant:\na", "papers")),
        ({"content": "t", "domain": "x"}, {"domain": "Y"}, ("t", "y")),
        (
            {"question": "q", "answer": "a", "reasoning": "r"},
            {},
            ("User:\nq\nAssistant:\n<think>\nr\n</think>\na", "papers"),
        ),
    ],
)
def test_fields(tmp_path, record, fields, expected):
    assert read(tmp_path / "papers-00001-of-00009-9f3a.jsonl", json.dumps(record), **fields) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a", "abstract": "b"}', "text or abstract. The fields are: text, abstract"),
        ("a.jsonl", '{"words": "a", "meta": {"id": 1}}', "The fields are: words, meta.id"),
        ("a.csv", "id,type,words\n1,review,a b\n2,article,c d\n", "The fields are: id, type, words"),
        ("a.jsonl", '{"text": "a", "instruction": "b", "output": "c"}', "text or instruction"),
        ("a.jsonl", '[{"role": "user", "content": "b"}]', "wrap each conversation"),
        ("a.jsonl", '{"prompt": "a", "response": "b", "nexa_test_example": true}', "never trained on"),
        ("a.csv", "words,id\na,1\n", "The fields are: words, id"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "a.jsonl:2: text holds int"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n', "a.jsonl:2"),
        ("a.jsonl", '{"text": "é"}\n'.encode() + b'{"text": "\xe9"}\n', "not valid UTF-8"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 200 + "]" * 200 + "}", "deeper than the limit"),
        ("a.json", "[" * 100_000, "deeper than the limit"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}\n]', "a.json:3"),
        ("a.csv", 'text,domain\n"a\nb",x\nc,d,e\n', "a.csv:4: 3 cells"),
        ("a.csv", 'text,domain\n"a,x\nb,y\n', "a.csv:2: a quote opens"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.txt", "Привет мир".encode("cp1251"), "--encoding"),
        ("a.txt", b"PK\3\4\0\0 some binary file", "binary data"),
        ("a.fasta", "MKV\n>a\nMKV\n", "a.fasta:1"),
        ("a.odt", "x", "Nexa reads"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path / name, content)


def test_skipping_and_a_stated_encoding(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"te\n{"text": "a"}\n{"id": 1}\n', skip_broken=True) == [1, ("a", "a"), 3]
    assert read(tmp_path / "a.txt", "Привет".encode("cp1251"), encoding="cp1251") == [("Привет", "a")]


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n"), ("a.txt", "")]
)
def test_a_record_past_the_limit(tmp_path, name, start):
    with pytest.raises(InputError, match="exceeds the limit"):
        read(tmp_path / name, start + "a" * (MAX_RECORD_CHARS + 99))


def test_folders_and_globs_give_domains(tmp_path):
    for name in (
        "Physics/x/a.txt",
        "Physics/b.md",
        "biology/c.jsonl",
        "biology/.hidden.txt",
        "README.md",
        "figure.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    notices = []
    assert [source.domain for source in find_sources([str(tmp_path)], notices.append)] == [
        "physics",
        "physics",
        "biology",
    ]
    assert "Left out 3" in notices[0]
    assert [source.domain for source in find_sources([f"{tmp_path}/P*/*.md"], print)] == ["physics"]
    with pytest.raises(InputError, match="no such file"):
        find_sources([f"{tmp_path}/*.nothing"], print)
