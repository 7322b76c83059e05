"""How faithfully papers are read: their numbers, their table cells and their whole sentences.

Give a folder of papers. A PDF's or a web page's source is the JATS or LaTeX file beside it with the same name. Numbers
need JATS, and fidelity_scores.py says how they and the cells are counted.
"""

import argparse
import os
import re
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import pypdfium2
from fidelity_scores import VERDICTS, Finding, paragraphs, score_cells, score_numbers

from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import find_sources

_FORMATS = {".pdf": "PDF", ".xml": "JATS", ".nxml": "JATS", ".html": "HTML", ".tex": "LaTeX"}
_CORES = len(os.sched_getaffinity(0))
# Formulas, citations and numbered references are typeset in ways that the source does not tell.
_NOT_PROSE = re.compile(r"[$\\\[^_]|^#| \| |(Section|Figure|Table|Theorem|Definition|Lemma) [\d?]")


def _read(paths: Sequence[Path]) -> list[str]:
    sources = [source for path in paths for source in find_sources([str(path)], print)]
    each = EntryReader(Reading(), {}).each(sources, _CORES)
    return ["\n\n".join(entry.document.text for entry in entries if entry.document) for entries in each]


def _bare(path: Path) -> str:
    return "".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(path))


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("[-‐–]", "", unicodedata.normalize("NFKC", text).lower())))


def _sentences(text: str) -> list[str]:
    found = (one for line in text.split("\n") for one in re.split(r"(?<=[a-z)\]][.?!]) (?=[A-Z])", line))
    return [
        one
        for one in found
        if len(one.split()) >= 8 and one[0].isupper() and one[-1] == "." and not _NOT_PROSE.search(one)
    ]


def _score_sentences(source: str, text: str) -> Iterator[Finding]:
    """Look for each plain sentence within one paragraph of `text`, ignoring case and punctuation."""
    got = "\n".join(map(_words, text.split("\n\n")))
    for sentence in _sentences(source):
        yield Finding("right" if _words(sentence) in got else "missing", "", sentence)


def _measures(path: Path, texts: dict[Path, str]) -> Iterator[tuple[str, Iterator[Finding]]]:
    kind = _FORMATS[path.suffix]
    sources = [other for suffix in (".xml", ".nxml", ".tex") if (other := path.with_suffix(suffix)) in texts]
    if sources and sources[0].suffix != ".tex":
        yield f"numbers from {kind}", score_numbers(paragraphs(sources[0].read_bytes()), texts[path])
    if sources and kind == "PDF":
        yield "sentences from PDF", _score_sentences(texts[sources[0]], texts[path])
    if kind in ("JATS", "HTML"):
        yield f"cells from {kind}", score_cells(path.read_bytes(), kind == "HTML", texts[path])


def _shares(counts: Counter[str]) -> str:
    shares = (f"{counts[verdict] / counts.total():.2%} {verdict}" for verdict in VERDICTS if counts[verdict])
    return f"of {counts.total():,}, {', '.join(shares)}"


def _print_fidelity(paths: Sequence[Path], failures: str | None) -> None:
    texts = dict(zip(paths, _read(paths), strict=True))
    totals, papers = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for path in paths:
        for measure, scored in _measures(path, texts):
            if not (findings := list(scored)):
                continue
            counts = Counter(finding.verdict for finding in findings)
            totals[measure] += counts
            papers[measure] += 1
            print(f"{path.parent.name}/{path.name}: {measure}: {_shares(counts)}")
            for finding in findings:
                if finding.verdict != "right" and failures is not None and failures in measure:
                    print(f"    {finding.verdict} {finding.written}\n      source: {finding.source}")
                    if finding.got:
                        print(f"      got:    {finding.got}")
    print()
    for measure, counts in sorted(totals.items()):
        print(f"{measure}, {papers[measure]} papers: {_shares(counts)}")


def _print_rate(pdfs: Sequence[Path]) -> None:
    ratios = []
    for _ in range(5):
        started = time.perf_counter()
        with ProcessPoolExecutor(_CORES) as pool:
            list(pool.map(_bare, pdfs))
        between = time.perf_counter()
        _read(pdfs)
        ratios.append((between - started) / (time.perf_counter() - between))
    print(
        f"rate over bare PDFium, both on {_CORES} cores: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    flags.add_argument(
        "--failures",
        nargs="?",
        const="",
        metavar="MEASURE",
        help="list each failure in context: all, or those of a measure such as 'numbers from PDF' or 'cells'",
    )
    flags.add_argument("--rate", action="store_true", help="instead, time the PDFs beside bare PDFium")
    given = flags.parse_args()
    if given.rate:
        _print_rate(sorted(given.folder.rglob("*.pdf")) * 2)
    else:
        _print_fidelity(sorted(path for path in given.folder.rglob("*") if path.suffix in _FORMATS), given.failures)
