"""The ingest report: what became of each input file, and each document that was dropped or held out."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import groupby
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError
from nexa_ds.ingest.doubts import PAPERS_KEPT, doubt_rate
from nexa_ds.storage.files import sync, write_text
from nexa_ds.terminal import print_table, printable

_INPUTS, _DROPPED, WITHHELD = "inputs.jsonl", "dropped.jsonl", "withheld.jsonl"
DROP_REASONS = ("empty", "duplicate", "broken", "near-duplicate", "contaminated", "test")
_NAMES_SHOWN = {"unusable": 20, "damaged": 20, "left out": 3}
_WITHHELD_KEYS = ("file", "line", "domain", "kind", "id", "tokens", "begins")
_FILES_SHOWN, _REASONS_SHOWN = 12, 20


class Ledger:
    """Rows of (file, kind, text, domain, line, count), in the writer's database so that they resume with it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS ledger (file, kind, text, domain, line, count)")

    def add(self, rows: Iterable[tuple[str, str, str, str, int]]) -> None:
        """Kept documents are only counted. Any other row says what happened, where and why."""
        runs = groupby(rows, lambda row: (row[0], "kept", "", "", 0) if row[1] == "kept" else row)
        counted = (
            (json.dumps(file), kind, json.dumps(text), *rest, len(list(run))) for (file, kind, text, *rest), run in runs
        )
        self._database.executemany("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?)", counted)

    def take_back(self, file: str, reason: str, detail: str, domain: str, line: int) -> None:
        """Drop a document that was counted as kept."""
        rows = [("kept", json.dumps(""), "", 0, -1), (reason, json.dumps(detail), domain, line, 1)]
        self._database.executemany(
            "INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?)", [(json.dumps(file), *row) for row in rows]
        )

    def texts(self, kind: str) -> list[str]:
        rows = self._database.execute(
            "SELECT text FROM ledger WHERE kind = ? GROUP BY text ORDER BY MIN(rowid)", [kind]
        )
        return [json.loads(text) for (text,) in rows]

    def write(self, directory: Path) -> None:
        for name, rows in ((_INPUTS, self.files()), (_DROPPED, self._drops())):
            with open(directory / name, "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            sync(directory / name)

    def files(self) -> Iterator[dict[str, Any]]:
        rows = self._database.execute(
            "SELECT file, kind, text, line, count FROM ledger "
            "JOIN (SELECT file, MIN(rowid) AS first FROM ledger GROUP BY file) USING (file) "
            "ORDER BY first, ledger.rowid"
        )
        for file, own in groupby(rows, lambda row: row[0]):
            counts, doubts, entry = Counter[str](), [], {"file": json.loads(file), "status": "read"}
            for _, kind, text, line, count in own:
                if kind in ("kept", *DROP_REASONS):
                    counts[kind] += count
                elif kind == "notice":
                    entry.setdefault("notices", []).append(json.loads(text))
                elif kind == "doubt":
                    doubts.append({"line": line, **json.loads(json.loads(text))})
                elif kind != "field":
                    entry |= {"status": kind, "reason": json.loads(text)}
            if doubts:
                entry["doubts"] = nlargest(PAPERS_KEPT, doubts, key=doubt_rate)
            yield entry | {"documents": counts.pop("kept", 0), "dropped": dict(counts)}

    def _drops(self) -> Iterator[dict[str, Any]]:
        for file, kind, text, domain, line, count in self._database.execute("SELECT * FROM ledger ORDER BY rowid"):
            if kind in DROP_REASONS:
                row = {"file": json.loads(file), "line": line, "domain": domain, "reason": kind}
                yield from [row | ({"detail": detail} if (detail := json.loads(text)) else {})] * count


def read_inputs(parts: Sequence[Path]) -> list[dict[str, Any]]:
    """The account of a corpus or its parts. It is empty for a corpus from before there was one."""
    merged: dict[str, dict[str, Any]] = {}
    for path in (part / _INPUTS for part in parts if (part / _INPUTS).exists()):
        try:
            rows = [json.loads(line) for line in path.read_bytes().splitlines()]
            _ = [
                (row["file"], row["documents"], row["dropped"], row["status"] == "read" or row["reason"])
                for row in rows
                if row["status"] != "part"
            ]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or delete it: training does not need it.") from None
        for row in rows:
            if (first := merged.setdefault(row["file"], row)) is not row:
                first["documents"] += row["documents"]
                first["dropped"] = dict(Counter(first["dropped"]) + Counter(row["dropped"]))
    return list(merged.values())


def read_withheld(parts: Sequence[Path]) -> list[dict[str, Any]]:
    """Each document and passage of the validation split, and where it is from, if the corpus says."""
    rows = []
    for path in (part / WITHHELD for part in parts if (part / WITHHELD).exists()):
        try:
            rows += [
                {key: row[key] for key in _WITHHELD_KEYS} for row in map(json.loads, path.read_bytes().splitlines())
            ]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or delete it: training does not need it.") from None
    return rows


def add_drops(corpus: Path, documents: Sequence[dict[str, Any]], reason: str, detail: str) -> None:
    """Enter in a finished corpus's account that some of its withheld documents have been dropped."""
    inputs = {row["file"]: row for row in read_inputs([corpus])}
    dropped = (corpus / _DROPPED).read_text() if (corpus / _DROPPED).exists() else ""
    for one in documents:
        place = {key: one[key] for key in ("file", "line", "domain")}
        dropped += json.dumps(place | {"reason": reason, "detail": detail}) + "\n"
        if file := inputs.get(one["file"]):
            file["documents"] -= 1
            file["dropped"][reason] = file["dropped"].get(reason, 0) + 1
    write_text(corpus / _DROPPED, dropped)
    write_text(corpus / _INPUTS, "".join(json.dumps(row) + "\n" for row in inputs.values()))


def print_withheld(withheld: Sequence[dict[str, Any]], place: Path, most: int) -> None:
    """Say what is held out for validation, and name the first `most`. Whole documents come first."""
    counts = Counter(row["kind"] for row in withheld)
    if not counts:
        return
    what = " and ".join(f"{count:,} {kind}(s)" for kind, count in sorted(counts.items()))
    print(f"Held out for validation: {what}. {place / WITHHELD} lists them all.")
    for row in sorted(withheld, key=lambda row: row["kind"])[:most]:
        print(printable("  {file}:{line}, a {kind} of {tokens:,} tokens: {begins:.50}...".format(**row)))


def print_inputs(inputs: list[dict[str, Any]], unused_fields: Sequence[str], place: Path) -> None:
    """Name a few files for each outcome. What Nexa tried and failed to read gets more room than what it passed by."""
    by_status: dict[str, list[dict[str, Any]]] = {}
    for row in inputs:
        by_status.setdefault(row["status"], []).append(row)
    read, parts = by_status.get("read", []), len(by_status.get("part", ()))
    counts = f"Read {len(read):,} file(s)" + (f", with {parts:,} that LaTeX documents input" if parts else "")
    print(f"{counts}, and left out {len(inputs) - len(read) - parts:,}. {place / _INPUTS} lists them all.")
    shown = read if len(read) <= _FILES_SHOWN else [row for row in read if not row["documents"]][:_FILES_SHOWN]
    for row in shown:
        drops = "".join(f", {count:,} {reason}" for reason, count in row["dropped"].items())
        print(printable(f"  Read {row['file']}: {row['documents']:,} kept{drops}"))
    for status, most in _NAMES_SHOWN.items():
        by_reason: dict[str, list[dict[str, Any]]] = {}
        for row in by_status.get(status, ()):
            by_reason.setdefault(row["reason"], []).append(row)
        groups = sorted(by_reason.items(), key=lambda group: -len(group[1]))
        for reason, rows in groups[:_REASONS_SHOWN]:
            names = ", ".join(row["file"] for row in rows[:most]) + (
                f" and {len(rows) - most:,} more" if len(rows) > most else ""
            )
            line = f"Damaged: {reason}{_kept_of(rows[0])}" if status == "damaged" else f"Left out {names}: {reason}"
            print(printable(f"  {line}."))
        if rest := sum(len(rows) for _, rows in groups[_REASONS_SHOWN:]):
            print(f"  And {rest:,} more file(s) that are {status}.")
    if unused_fields:
        print(printable(f"Fields that are not used: {', '.join(unused_fields)}."))


def _kept_of(row: dict[str, Any]) -> str:
    return f". Its first {row['documents']:,} document(s) are kept" if row["documents"] else ""


def print_domains(manifest: dict[str, Any]) -> None:
    nothing = {"documents": 0, "tokens": 0, "validation": {"documents": 0}}
    drops = manifest["dropped"]
    reasons = [reason for reason in DROP_REASONS if any(reason in dropped for dropped in drops.values())]
    rows: list[list[Any]] = []
    for name, dropped in drops.items():
        kept: Any = manifest["domains"].get(name, nothing)
        counts = (dropped.get(reason, 0) for reason in reasons)
        rows.append([printable(name), kept["documents"], kept["tokens"], kept["validation"]["documents"], *counts])
    total = ["total", *(sum(row[column] for row in rows) for column in range(1, 4 + len(reasons)))]
    print_table(["domain", "documents", "tokens", "validation", *reasons], [*rows, total])
