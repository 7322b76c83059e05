"""The commands of docs/project.md. NEXA_PROJECT_TEXT may name a folder with `papers` and `more-papers` of real text."""

import json
import os
import re
import shlex
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    ROOT,
    chunks_of,
    distinct_records,
    events,
    finish,
    log,
    manifest,
    nexa,
    sets,
    start_ranks,
    write_jsonl,
)

from nexa_ds.corpus.store import Corpus

BLOCKS = re.findall(r"(?s)```bash\n(.*?)```", (ROOT / "docs/project.md").read_text())
TRACED = [sys.executable, ROOT / "tests/support/traced.py"]


def chunks_by_domain(paths):
    """How often each chunk is in the corpus, as real text repeats itself."""
    corpus = Corpus(paths)
    split = corpus.split("train", 256)
    slots = ((domain, slot) for domain, count in enumerate(split.slots) for slot in range(count))
    return Counter(
        chunks_of(SimpleNamespace(chunks=[one for at in slots for one in split.read_slot(*at)]), corpus.domains)
    )


@pytest.mark.slow
def test_each_stage_survives_a_kill_and_another_number_of_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (folder, names) in enumerate(
        {"papers": ["biology", "physics"], "more-papers": ["art", "physics"]}.items()
    ):
        if real := os.environ.get("NEXA_PROJECT_TEXT"):
            (tmp_path / folder).symlink_to(Path(real, folder))
        else:
            write_jsonl(tmp_path / folder / "all.jsonl", distinct_records(names, 12_000, seed))
    experts, read = None, {}
    for words in (shlex.split(line)[1:] for block in BLOCKS for line in block.splitlines()):
        if words[0] != "pretrain":
            nexa(*words)
            continue
        out, trace = Path(words[words.index("--out") + 1]), tmp_path / "trace"
        command = [*TRACED, *words[1:], *sets(nexa__checkpoint__every=4, bf16__enabled=False)]
        statuses, said = finish(start_ranks(2, *command, env={"TRACE": str(trace), "KILL_AFTER": "7"}))
        assert -9 in statuses, said
        statuses, said = finish(start_ranks(1, *command, env={"TRACE": str(trace)}))
        assert statuses == [0] and "Resuming" in said[0], said
        experts = experts or manifest(out)["experts"]
        assert manifest(out)["experts"] == experts != {} and not events(out, "skip")
        assert [row["step"] for row in log(out)] == list(range(1, manifest(out)["step"] + 1))
        if "--init-from" not in words:
            for step, chunks in map(json.loads, trace.read_text().splitlines()):
                read = {earlier: own for earlier, own in read.items() if earlier < step} | {step: chunks}
            whole = chunks_by_domain(list(map(Path, manifest(out)["corpus"]["paths"])))
            taken = Counter(tuple(chunk) for chunks in read.values() for chunk in chunks)
            repeated, unread = ({name for name, _ in chunks} for chunks in (taken - whole, whole - taken))
            assert len(read) == manifest(out)["step"] and not repeated & unread
        trace.unlink()
    assert len(read) == 52  # 32 steps to the longer run's decay, and the anneal
    card = (tmp_path / "models/tuned/README.md").read_text()
    kinds = re.findall(r"(?m)^### \d\. (.*):", card)
    assert kinds == ["Pretraining", "Continued with changes", "Continued with changes", "Branch", "Fine-tuning"]
