"""Input past a stated limit, names that look like markup, and arbitrary bytes for each parser that Nexa wrote."""

import gzip
import json
import re
import shutil
import sys
from contextlib import suppress

import pytest
import yaml
from helpers import ROOT, distinct_records, run, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from nexa_ds import Generator, InputError, Trainer, export
from nexa_ds.cli import main
from nexa_ds.config import load_config
from nexa_ds.config.run import flatten
from nexa_ds.corpus.store import Corpus
from nexa_ds.doctor.checks import read_hostfile
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.ingest.questions import read_benchmarks
from nexa_ds.telemetry import logs

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just(10**400)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
KEYS = sorted(flatten(load_config("tiny").model_dump()))
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 9),
        st.binary(max_size=3) | st.sampled_from([bytes([one]) for one in b'{}[]"\\<>&$%,:*\n']),
    ),
    min_size=1,
    max_size=4,
)
SAMPLES = {
    "a.jsonl": '{"text": "One."}\n{"messages": [{"role": "user", "content": "a"}, '
    '{"role": "assistant", "content": "b"}]}\n',
    "a.json": '{"data": [{"question": "Why?", "choices": ["a", "b"], "answer": 1}, {"text": "Two."}]}',
    "a.csv": 'question,A,B,answer\n"Why, then?",x,y,B\nHow?,"p\nq",r,0\n',
    "a.fasta": ">one\nMKV\nDNA\n>two\nACGT\n",
    "a.smi": "CC(=O)O acid\nc1ccccc1 ring\n",
    "a.tex": r"\documentclass{a}\newcommand{\R}[1]{#1^2}"
    r"\begin{document}\section{A} Let $\R{x}$ be \emph{so}\cite{b}.\end{document}",
    "a.xml": "<article><body><sec><title>A</title><p>So <sup>2</sup> <xref>1</xref>.</p></sec></body></article>",
    "a.html": "<html><body><main><h1>A</h1><p>So <math><mi>x</mi></math>.</p><table><tr><td>1</td></tr></table></main>",
    "a.ris": "TY  - JOUR\nTI  - One\nAB  - So <sup>2</sup>\nand so.\nER  - \nTY  - BOOK\nN2  - Two.\nER  - \n",
    "a.nbib": "PMID- 1\nTI  - One\nAB  - So\n      and so.\n\nPMID- 2\nAB  - Two.\n",
    "a.ciw": "FN Science\nPT J\nTI One\nAB So\n   and so.\nER\nEF\n",
    "a.bib": '@string{t = "One"}\n@article{a, title = t,\n abstract = {5\\% of $x$ \\emph{caf\\\'e}}}\n',
    "a.ipynb": '{"cells": [{"cell_type": "markdown", "source": ["# A"]}, '
    '{"cell_type": "code", "source": "x", "outputs": []}]}',
}


def edited(text, edits):
    content = text.encode()
    for place, dropped, added in edits:
        content = content[: (at := int(place * len(content)))] + added + content[at + dropped :]
    return content


def texts_in(file):
    with suppress(InputError):
        each = EntryReader(Reading(), {}).each(find_sources([str(file)], print), 1)
        return [entry.document.text.encode() for entries in each for entry in entries if entry.document]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def test_each_limit_refuses_under_a_cap_on_memory_and_time(exported):
    done = run(sys.executable, ROOT / "benchmarks/limits.py", exported)
    assert done.stdout.count("status 2") >= 20 and "Traceback" not in done.text
    for name in ("long.docx", "wide.docx", "long.ris", "long.nbib", "long.ciw", "long.bib", "long.tei.xml"):
        assert re.search(rf"status 2 .*{name}.* exceeds the limit", done.stdout)


@given(st.sampled_from(KEYS), VALUES)
def test_a_setting_is_kept_or_refused_in_any_spelling(scratch, key, value):
    (scratch / "a.json").write_text(json.dumps({"extends": "tiny", key: value}))
    (scratch / "a.yaml").write_text(yaml.safe_dump({"extends": "tiny", key: value}))
    found = []
    for source, overrides in (
        (scratch / "a.json", []),
        (scratch / "a.yaml", []),
        ("tiny", [f"{key}={yaml.safe_dump(value)}"]),
    ):
        try:
            found.append(load_config(str(source), overrides))
        except InputError:
            found.append(None)
    assert found[0] == found[1] == found[2]


@given(EDITS, st.sampled_from(["json", "yaml"]))
def test_an_edited_config_loads_or_is_refused(scratch, edits, suffix):
    (file := scratch / f"b.{suffix}").write_bytes(edited((ROOT / "ds_configs/tiny.json").read_text(), edits))
    with suppress(InputError):
        config = load_config(str(file))
        assert type(config).model_validate_json(config.model_dump_json()) == config


@given(st.data())
def test_an_edited_manifest_reads_text_of_the_corpus_or_is_refused(scratch, corpus, data):
    copy = shutil.copytree(corpus, scratch / "corpus", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.bin"))
    manifest = section = json.loads((corpus / "manifest.json").read_text()) | {"checksums": False}
    while isinstance(section[key := data.draw(st.sampled_from(sorted(section)))], dict) and section[key]:
        section = section[key]
    section[key] = data.draw(VALUES)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with suppress(InputError):
        assert {one.tobytes() for _, one in Corpus([copy]).documents("train")} <= {
            one.tobytes() for _, one in Corpus([corpus]).documents("train")
        }


@given(
    st.lists(st.binary(max_size=9) | VALUES.map(lambda value: json.dumps({"step": value}).encode()), max_size=9),
    st.integers(0, 9),
)
def test_bad_lines_cost_a_log_no_good_one(scratch, garbage, step):
    good = [{"step": number, "loss": 1.0, "step_seconds": 1} for number in range(1, len(garbage) + 1)]
    (scratch / "metrics.jsonl").write_bytes(
        b"".join(b"%s\n%s\n" % (json.dumps(row).encode(), bad) for row, bad in zip(good, garbage, strict=True))
        + b'{"st'
    )
    assert list(logs.read_log(scratch, "metrics")) == good
    logs.rewind(scratch, step)
    logs.append(scratch, "metrics", last := {"step": step + 1, "loss": None, "step_seconds": 1})
    assert list(logs.read_log(scratch, "metrics")) == [*good[:step], last]


@given(EDITS)
def test_an_edited_hostfile_is_refused_or_means_the_same_to_deepspeed(scratch, edits):
    from deepspeed.launcher.runner import fetch_hostfile

    (file := scratch / "hosts").write_bytes(edited("# two\nnode-1 slots=8\nnode2.lab slots=4 # old\n", edits))
    with suppress(InputError):
        assert read_hostfile(file) == dict(fetch_hostfile(str(file)))


@pytest.mark.parametrize("name", SAMPLES)
@given(edits=EDITS)
def test_an_edited_input_gives_text_or_a_refusal(scratch, name, edits):
    (file := scratch / name).write_bytes(edited(SAMPLES[name], edits))
    (scratch / f"{name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    assert texts_in(file) == texts_in(scratch / f"{name}.gz")
    with suppress(InputError):
        assert all(one.choices[one.answer] for one in read_benchmarks([str(file)], print).with_choices["a"])


def test_names_stay_text(config, tmp_path, capsys):
    names = [
        "\x1b]0;title\x07red\x1b[31m",
        "![x](http://a.invalid/x.png)",
        "=cmd|é" + "é" * 300,
        "../../up",
        ".._.._up",
    ]
    data, out = write_jsonl(tmp_path / "a.jsonl", distinct_records(names, 9, 0)), tmp_path / "run"
    Trainer(config, data, out, 2, {"csv_monitor.enabled": True}).train()
    card = (export(out, tmp_path / "model") / "README.md").read_text()
    assert "![x](" not in card and r"!\[x\](http\://a" in card and "\x1b" not in card
    tables = list(out.glob("csv_monitor/nexa/validation_loss_*.csv"))
    assert len(tables) == 5 and not any(cell in table.read_text() for table in tables for cell in ("\x1b", ",="))
    for command in (
        ["eval", out],
        ["experts", out, "--prompt=a"],
        ["inspect", *out.glob("corpus/*/")],
        ["plan", "--data", data, "--set=nexa.data.mixture.x=1"],
    ):
        with pytest.raises(SystemExit):
            main(list(map(str, command)))
        text = "".join(capsys.readouterr())
        assert r"\x1b]0;title" in text and "\x1b" not in text


def test_a_cache_larger_than_memory_is_refused(exported, monkeypatch):
    monkeypatch.setattr("nexa_ds.inference.generator._MAX_CACHE_TOKENS", 10**15)
    with pytest.raises(InputError, match="GiB are free"):
        Generator(exported, cache_tokens=10**14)
