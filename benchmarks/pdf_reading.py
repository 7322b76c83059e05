"""Reading PDFs: the rate beside bare PDFium, and the share of each source's sentences that come out whole.

Give a folder of papers. A PDF's source is the JATS or LaTeX file beside it with the same name.
"""

import argparse
import os
import re
import time
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import pypdfium2

from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import find_sources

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
    return " ".join(re.findall(r"[^\W_]+", re.sub("[-–]", "", unicodedata.normalize("NFKC", text).lower())))


def _sentences(text: str) -> list[str]:
    found = (one for line in text.split("\n") for one in re.split(r"(?<=[a-z)\]][.?!]) (?=[A-Z])", line))
    return [
        one
        for one in found
        if len(one.split()) >= 8 and one[0].isupper() and one[-1] == "." and not _NOT_PROSE.search(one)
    ]


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    pdfs = sorted(flags.parse_args().folder.rglob("*.pdf"))
    whole = total = papers = 0
    for path, text in zip(pdfs, _read(pdfs), strict=True):
        others = [other for suffix in (".xml", ".nxml", ".tex") if (other := path.with_suffix(suffix)).exists()]
        if sentences := _sentences("".join(_read(others[:1]))):
            paragraphs = "\n".join(map(_words, text.split("\n\n")))
            found = sum(_words(sentence) in paragraphs for sentence in sentences)
            whole, total, papers = whole + found, total + len(sentences), papers + 1
            print(f"{path.name}: {found / len(sentences):.1%} of {len(sentences)} sentences")
    print(f"{papers} papers: {whole / max(1, total):.1%} of {total:,} sentences")
    ratios, pdfs = [], pdfs * 2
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
