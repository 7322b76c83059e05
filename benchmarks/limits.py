"""Go past each stated limit, with 1 GiB of memory and 20 s of CPU time to spare, and time the refusal."""

import argparse
import io
import os
import resource
import sys
import time
import zipfile
from contextlib import redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import nexa_ds.inference.generator  # noqa: F401 (start-up is not what is timed)
from nexa_ds.cli import main

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))
CONFIGS = {
    "aliases.yaml": ALIASES,
    "merges.yaml": "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40)),
    "loop.yaml": "a: &a {b: *a}",
    "deep.yaml": "a: " + "[" * 100_000,
    "deep.json": "[" * 1_000_000,
    "long.yaml": "a: [" + "1," * 100_000 + "]",
    "long.json": '{"a": [' + "1," * 1_000_000 + "1]}",
    "large.yaml": "#" * 30_000_000,
    "digits.yaml": "nexa: {seed: " + "1:" * 100_000 + "1}",
    "dots.yaml": "a." * 400 + "a: 1",
}
SETTINGS = ["batch.tokens=2600000000", "seed=2026-13-45", "data.mixture={a: 1.0e+308, b: 1.0e+308}", f"steps={10**30}"]
SETTINGS += [
    "optimizer.lr=1e300",
    "model.num_hidden_layers=1000000000",
    "data.vocab_size=4000000000",
    "seed=" + "[" * 9999,
]

LINK = '<Relationships><Relationship Type="a/officeDocument" Target="document.xml"/></Relationships>'
CELL = '<tc><tcPr><gridSpan val="2000000000"/></tcPr><p><r><t>1</t></r></p></tc>'


def papers() -> list[str]:
    """Write a file past each limit of Word documents, citation exports and TEI."""
    bodies = {
        "long.docx": "<p/>" * (2**24 + 1),
        "deep.docx": "<ins>" * 10_000 + "</ins>" * 10_000,
        "wide.docx": f"<tbl><tr>{CELL}</tr></tbl>",
    }
    for name, body in bodies.items():
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
            packed.writestr("_rels/.rels", LINK)
            packed.writestr("document.xml", f"<document><body>{body}</body></document>")
    words = "word " * 1000 + "\n"
    texts = {
        "long.ris": "TY  - JOUR\nAB  - " + words * 1000,
        "long.nbib": "PMID- 1\nAB  - " + words * 1000,
        "long.ciw": "PT J\nAB " + words * 1000,
        "long.bib": "@article{a, abstract = {" + words * 1000,
        "long.tei.xml": '<TEI xmlns="http://www.tei-c.org/ns/1.0"><text><body>' + f"<p>{words}</p>" * 14_000,
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    return [*bodies, *texts]


def cases(model: str) -> list[list[str]]:
    for name, text in CONFIGS.items():
        Path(name).write_text(text)
    Path("prompt.txt").write_text("word " * 6_000_000)
    Path("quiz.jsonl").write_text('{"choices": ["a", "b"], "answer": 0, "question": "%s"}' % ("word " * 6_000_000))
    return [
        *(["pretrain", "--config", name] for name in CONFIGS),
        *(["pretrain", "--set", f"nexa.{setting}"] for setting in SETTINGS),
        ["generate", model, "--prompts", "prompt.txt"],
        ["generate", model, "--prompt", os.fsdecode(b"caf\xe9")],
        ["generate", model, "--prompt", "a", "--cache-tokens", str(10**12)],
        ["generate", model, "--prompt", "a", "--stop", "a" * 100_000],
        ["experts", model, "--prompt", "a" * 30_000_000],
        ["eval", model, "--benchmark", "quiz.jsonl"],
        ["prepare", "prompt.txt", "--out", "corpus", "--part", f"0/{10**8}"],
        ["prepare", "prompt.txt", "--out", "corpus", "--vocab-size", str(10**400)],
        ["prepare", "prompt.txt", "--out", "corpus", "--workers", "100000"],
        *(["prepare", name, "--out", f"{name}.corpus"] for name in papers()),
    ]


def refusal(arguments: list[str]) -> tuple[object, float, str]:
    started, spent = time.perf_counter(), int(time.process_time())
    resource.setrlimit(resource.RLIMIT_CPU, (spent + 20, resource.RLIM_INFINITY))
    try:
        with redirect_stderr(said := io.StringIO()):
            main(arguments)
    except SystemExit as end:
        return end.code, time.perf_counter() - started, said.getvalue()
    return 0, 0, ""


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("model", type=Path, help="any export")
    export, failures, slowest = str(flags.parse_args().model.resolve()), 0, 0.0
    with TemporaryDirectory(prefix="nexa-benchmark-") as scratch:
        os.chdir(scratch)
        commands = cases(export)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30, resource.RLIM_INFINITY))
        for command in commands:
            status, seconds, message = refusal(command)
            failures, slowest = failures + (status != 2 or len(message) > 1000), max(slowest, seconds)
            print(f"status {status} in {seconds:.2f} s: {message.strip()[:200]}")
    print(f"The slowest of {len(commands)} refusals took {slowest:.2f} s.")
    sys.exit(bool(failures))
