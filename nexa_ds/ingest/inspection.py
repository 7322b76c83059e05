"""`nexa inspect`: what a corpus holds, and what became of its inputs."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.manifest import read_corpus_manifest
from nexa_ds.corpus.store import SPLITS, Corpus, Shard
from nexa_ds.ingest.doubts import print_worst_papers
from nexa_ds.ingest.report import print_inputs, print_withheld, read_inputs, read_withheld
from nexa_ds.terminal import print_table, printable
from nexa_ds.tokenizer.encoding import UNTRAINED

_MEASURED_DOCUMENTS, _MEASURED_TOKENS = 200, 2000  # of each domain and document, for bytes a token
_LENGTHS_KEPT = 100_000  # of each shard
_SPAN_TOKENS = 120
_WITHHELD_SHOWN, _PAPERS_SHOWN = 40, 10


def inspect_corpus(path: Path, samples: int) -> dict[str, Any]:
    """Describe a corpus or its parts, with `samples` training documents of each domain."""
    corpus = Corpus([path])
    manifests = list(map(read_corpus_manifest, corpus.paths))
    dropped: dict[str, Counter[str]] = {}
    for manifest in manifests:
        for name, counts in manifest.dropped.items():
            dropped.setdefault(name, Counter()).update(counts)
    domains, shown = {}, []
    for index, name in enumerate(corpus.domains):
        train, validation = (corpus.shards[split][index] for split in SPLITS)
        domains[name] = _describe(corpus, train, validation)
        for tokens, marks in _spread(train or validation, samples):
            shown.append({"domain": name, "tokens": len(tokens), "spans": _spans(corpus, tokens, marks)})
    return {
        "documents": sum(manifest.documents for manifest in manifests),
        "tokens": corpus.tokens,
        "vocab_size": manifests[0].vocab_size,
        "parts": len(manifests),
        "domains": domains,
        "dropped": {name: dict(counts) for name, counts in dropped.items()},
        "filters": manifests[0].filters,
        "unused_fields": list(dict.fromkeys(name for one in manifests for name in one.unused_fields)),
        "inputs": read_inputs(corpus.paths),
        "withheld": read_withheld(corpus.paths),
        "samples": shown,
    }


def _describe(corpus: Corpus, train: list[Shard], validation: list[Shard]) -> dict[str, Any]:
    shards, lengths, longest = train + validation, [], 0
    documents = sum(len(shard.arrays[2]) - shard.passages for shard in shards)
    whole = [shard for shard in shards if not shard.passages] or shards
    for own in (ends - firsts for shard in whole for firsts, ends in shard.bounds()):
        lengths.append(own[:: 1 + documents // _LENGTHS_KEPT].copy())
        longest = max(longest, int(own.max()))
    starts = [tokens[:_MEASURED_TOKENS] for tokens, _ in _spread(shards, _MEASURED_DOCUMENTS)]
    size = sum(len(corpus.tokenizer.decode(tokens).encode()) for tokens in starts)
    median, p95 = np.percentile(np.concatenate(lengths), [50, 95], method="nearest").tolist()
    return {
        "documents": documents,
        "tokens": sum(shard.length for shard in shards),
        "validation_documents": sum(len(shard.arrays[2]) for shard in validation),
        "length": {"median": median, "p95": p95, "max": longest},
        "bytes_per_token": round(size / sum(map(len, starts)), 3),
    }


def _spread(shards: list[Shard], count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The tokens and marks of up to `count` documents, evenly spaced."""
    firsts = np.cumsum([0, *(len(shard.arrays[2]) for shard in shards)])
    documents = []
    for index in np.linspace(0, firsts[-1], min(count, firsts[-1]), endpoint=False).astype(int):
        shard = firsts.searchsorted(index, "right") - 1
        documents.append(shards[shard].document(int(index - firsts[shard])))
    return documents


def _spans(corpus: Corpus, tokens: np.ndarray, marks: np.ndarray) -> list[dict[str, Any]]:
    """A document's trained and untrained stretches, with control tokens. A long one shows its two ends."""
    spans, start = [], 0

    def decode(ids: np.ndarray) -> str:
        return corpus.tokenizer.backend.decode(ids.tolist(), skip_special_tokens=False)

    for is_trained, run in groupby((marks < UNTRAINED).tolist()):
        ids = tokens[start : (start := start + len(list(run)))]
        is_long = len(ids) > _SPAN_TOKENS * 3 // 2
        text = f"{decode(ids[:_SPAN_TOKENS])} [...] {decode(ids[-_SPAN_TOKENS // 4 :])}" if is_long else decode(ids)
        spans.append({"text": text, "trained": is_trained})
    return spans


def print_inspection(report: dict[str, Any], path: Path) -> None:
    if report["inputs"]:
        print_inputs(report["inputs"], report["unused_fields"], path / "part-*" if report["parts"] > 1 else path)
    else:
        print("The corpus has no report on its input files. Prepare it again to get one.")
    print_worst_papers(report["inputs"], _PAPERS_SHOWN, with_places=True)
    header = ["domain", "documents", "tokens", "validation", "median length", "95%", "longest", "bytes a token"]
    rows = [
        [printable(name), one["documents"], one["tokens"], one["validation_documents"], *one["length"].values()]
        + [f"{one['bytes_per_token']:.2f}"]
        for name, one in report["domains"].items()
    ]
    print_table(header, rows)
    dropped = sum(map(Counter, report["dropped"].values()), Counter[str]())
    totals = "{documents:,} documents and {tokens:,} tokens, of a vocabulary of {vocab_size:,}".format(**report)
    print(f"{totals}. Dropped: {', '.join(f'{count:,} {why}' for why, count in dropped.items()) or 'none'}.")
    print_withheld(report["withheld"], path / "part-*" if report["parts"] > 1 else path, _WITHHELD_SHOWN)
    for sample in report["samples"]:
        print(printable(f"\n--- {sample['domain']}, {sample['tokens']:,} tokens; what is trained on stands in [[ ]]"))
        print(printable("".join(f"[[{one['text']}]]" if one["trained"] else one["text"] for one in sample["spans"])))
