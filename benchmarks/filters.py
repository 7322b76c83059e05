"""`nexa prepare`'s two filters: what they drop of planted copies and questions, and what they cost."""

import json
import random
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

from common import parser, workspace
from prepare_rate import run_prepare

from nexa_ds import prepare
from nexa_ds.corpus.store import Corpus

_PLANTED = 300


def _write(path: Path, texts: list[str], field: str = "text") -> Path:
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return path


def _changed(text: str, words: list[str], rng: random.Random) -> str:
    own = re.split(r"(\s+)", text)
    for index in rng.sample(range(0, len(own), 2), round(0.02 * (len(own) + 1) / 2)):
        own[index] = rng.choice(words)
    return f"Reprinted in volume {rng.randint(1, 99)} of the collected notes\n\n" + "".join(own)


def _shared(text: str, other: str) -> float:
    """The share of a text's words that lie in a run of five that the other has too."""
    own, others = (re.findall(r"\w+", one.lower()) for one in (text, other))
    known = {tuple(others[at : at + 5]) for at in range(len(others))}
    return len({at + step for at in range(len(own)) if tuple(own[at : at + 5]) in known for step in range(5)}) / len(
        own
    )


def _report_drops(folder: Path, tokenizer: Path, texts: list[str], words: list[str], questions: list[str]) -> None:
    rng = random.Random(0)
    copies = [_changed(text, words, rng) for text in rng.sample(texts, _PLANTED)]
    spellings = (str.upper, str.lower, lambda text: re.sub(r"[^\w\s]", "", text))
    hosts = [f"{' '.join(rng.choices(words, k=200))} {rng.choice(spellings)(one)} The end." for one in questions]
    inputs = _write(folder / "planted.jsonl", everything := texts + copies + hosts)
    with redirect_stdout(sys.stderr):
        out = prepare(
            inputs,
            folder / "planted",
            tokenizer=tokenizer,
            drop_near_duplicates=True,
            decontaminate=folder / "questions.jsonl",
        )
    dropped = {row["line"] - 1: row for row in map(json.loads, (out / "dropped.jsonl").read_text().splitlines())}
    found = sum(index in dropped for index in range(len(texts), len(texts) + _PLANTED))
    print(f"near-copies dropped: {found} of {_PLANTED}")
    print(f"planted questions dropped: {sum(index >= len(texts) + _PLANTED for index in dropped)} of {len(questions)}")
    own = [row for index, row in dropped.items() if index < len(texts)]
    alike = [(row["line"], int(row["detail"].rpartition(":")[2])) for row in own if row["reason"] == "near-duplicate"]
    least = min((_shared(everything[line - 1], everything[other - 1]) for line, other in alike), default=1)
    print(f"of {len(texts):,} originals, {len(own)} dropped; {len(alike)} as near-duplicates, sharing {least:.0%}+")


def _report_cost(folder: Path, tokenizer: Path, texts: list[str], megabytes: int) -> None:
    """On real sentences in new orders, so that every document is kept and remembered."""
    rng, sentences = random.Random(0), [one for text in texts for one in text.split(". ")]
    filters, results = ["--drop-near-duplicates", "--decontaminate", str(folder / "questions.jsonl")], {}
    for size in (megabytes, 10 * megabytes):
        documents = [". ".join(rng.choices(sentences, k=15))[:4000] for _ in range(size * 450)]
        source = _write(folder / f"{size}.jsonl", documents)
        results[size] = len(documents), *run_prepare(source, tokenizer, folder / f"filtered-{size}", filters)
    (few, short, _, low), (many, long, _, high) = results.values()
    plain = run_prepare(source, tokenizer, folder / "plain")[0]
    print(
        f"on {many:,} documents, {source.stat().st_size / 1e6:.0f} MB: {plain / long:.2f} of the rate without filters"
    )
    print(
        f"at ten times the input: time {long / short:.1f}, memory {(high - low) / (many - few):+.0f} bytes a document"
    )


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--megabytes", type=int, default=20, help="about the size of the smaller timed input")
    flags.add_argument("--only", choices=["drops", "cost"])
    options = flags.parse_args()
    with workspace(options.data, 32_768) as (folder, small):
        sample, rng = Corpus([small]), random.Random(1)
        texts = [
            sample.tokenizer.decode(tokens)
            for split in ("train", "validation")
            for _, tokens in sample.documents(split)
        ]
        words = [word for text in texts[::20] for word in text.split()[:500]]
        questions = [" ".join(rng.choices(words, k=rng.randint(8, 40))) + "?" for _ in range(_PLANTED)]
        _write(folder / "questions.jsonl", questions, "question")
        if options.only != "cost":
            _report_drops(folder, small, texts, words, questions)
        if options.only != "drops":
            _report_cost(folder, small, texts, options.megabytes)
