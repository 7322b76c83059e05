"""The page of `nexa eval --html`: each question, the models' replies side by side, and its source."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from nexa_ds.privacy import Redactor

if TYPE_CHECKING:
    from nexa_ds.inference.free_answers import Column, Reply

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Replies</title><style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 1.5em; color: #1a1a1a; background: white }
table { border-collapse: collapse; width: 100%; table-layout: fixed }
th, td { border: 1px solid #ccc; padding: .5em; text-align: left; vertical-align: top; overflow-wrap: anywhere }
thead th { position: sticky; top: 0; background: #eee }
p { margin: .3em 0; white-space: pre-wrap }
.right { background: #e2f4e2 } small, summary { color: #555 }
</style>"""


def replies_page(columns: Sequence["Column"]) -> str:
    redactor, body = Redactor(Path(column.model) for column in columns), []
    for benchmark in dict.fromkeys(column.benchmark for column in columns):
        own = [column for column in columns if column.benchmark == benchmark]
        headings = "".join(
            f"<th>{escape(redactor.text(column.label))}<br>"
            f"<small>{sum(reply.is_right for reply in column.replies)} of {len(column.replies)} right</small>"
            for column in own
        )
        rows = "\n".join(map(_row, zip(*(column.replies for column in own), strict=True)))
        body.append(f"<h1>{escape(benchmark)}</h1><table><thead><tr><th>Question{headings}<tbody>{rows}</table>")
    return f'<!doctype html><html lang="en">{_HEAD}{"".join(body)}</html>\n'


def _row(replies: Sequence["Reply"]) -> str:
    question = replies[0].question
    cell = f"<p><b>{escape(question.text)}</b><p>{escape(' | '.join(question.answers))}"
    if question.quotation:
        cell += f"<p><small>{escape(question.paper)}: “{escape(question.quotation)}”</small>"
    for passage in max((reply.passages for reply in replies), key=len):
        cell += f"<details><summary>Found in {escape(passage.paper)}</summary><p>{escape(passage.text)}</details>"
    verdicts = ("right" if reply.is_right else "wrong" for reply in replies)
    return f"<tr><td>{cell}" + "".join(
        f'<td class="{verdict}"><small>{verdict}</small><p>{escape(reply.text)}'
        for reply, verdict in zip(replies, verdicts, strict=True)
    )
