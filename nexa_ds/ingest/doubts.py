"""Which papers came out worst: what their readers did not know, how often, and where."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nexa_ds.ingest.streams import Doubt
from nexa_ds.terminal import printable

_CAUSES_KEPT, _CAUSES_NAMED = 10, 3  # of each paper
_CONTEXT_CHARS = 40
_LEAST_WORDS = 1000  # so that one doubt does not make an abstract the worst paper
PAPERS_KEPT = 20  # of each file


def describe_doubts(doubts: Sequence[Doubt], text: str) -> str:
    """A paper's entry in the ingest report, as JSON: its commonest causes, each with its count and first place."""
    first = {doubt.cause: doubt.written for doubt in reversed(doubts)}
    commonest = Counter(doubt.cause for doubt in doubts).most_common(_CAUSES_KEPT)
    causes = [{"cause": cause, "count": count, **_place(first[cause], text)} for cause, count in commonest]
    return json.dumps({"count": len(doubts), "words": len(text.split()), "causes": causes})


def _place(written: str, text: str) -> dict[str, str]:
    start = text.find(written)
    if start < 0:
        return {"section": "", "place": written[: 2 * _CONTEXT_CHARS]}
    _, mark, heading = f"\n{text[:start]}".rpartition("\n#")
    around = text[max(0, start - _CONTEXT_CHARS) : start + min(len(written), _CONTEXT_CHARS) + _CONTEXT_CHARS]
    return {"section": heading.partition("\n")[0].strip("# ")[:80] if mark else "", "place": " ".join(around.split())}


def doubt_rate(paper: dict[str, Any]) -> float:
    return paper["count"] / max(paper["words"], _LEAST_WORDS)


def print_worst_papers(inputs: Sequence[dict[str, Any]], most: int, with_places: bool) -> None:
    """`inputs` are the rows of the ingest report."""
    papers = [{"file": row["file"], **paper} for row in inputs for paper in row.get("doubts", ())]
    if not papers:
        return
    hint = "" if with_places else " `nexa inspect` shows the places."
    print(f"What Nexa did not know in a paper is kept as written, or marked with \ufffd. These have the most.{hint}")
    for paper in sorted(papers, key=doubt_rate, reverse=True)[:most]:
        name = paper["file"] if paper["line"] <= 2 else f"{paper['file']}:{paper['line']}"
        opening = f"  {name}: {paper['count']:,} in {paper['words']:,} words"
        if not with_places:
            causes = ", ".join("{cause} ({count:,})".format(**one) for one in paper["causes"][:_CAUSES_NAMED])
            print(printable(f"{opening}: {causes}"))
            continue
        print(printable(opening))
        for one in paper["causes"]:
            section = f', first under "{one["section"]}"' if one["section"] else ""
            print(printable(f"    {one['cause']} ({one['count']:,}){section}: ...{one['place']}..."))
