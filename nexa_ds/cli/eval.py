import json
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from nexa_ds.cli.options import (
    AnswerField,
    AnswersFrom,
    ChoicesField,
    DistractorField,
    Dtype,
    Json,
    QuestionField,
    Sources,
)
from nexa_ds.errors import InputError

if TYPE_CHECKING:
    from nexa_ds.inference.free_answers import Column


def command(
    model: Annotated[
        list[Path],
        Argument(
            metavar="MODEL...", help="Runs, also as RUN@STEP, or models by folder or Hub name.", show_default=False
        ),
    ],
    data: Annotated[
        list[str] | None, Option(metavar="CORPUS_OR_FILES", help="Repeatable.  [default: the first run's corpus]")
    ] = None,
    seq_len: Annotated[
        int | None, Option(min=2, help="The longest chunk.  [default: the shortest that a model was trained at]")
    ] = None,
    tokens_per_domain: Annotated[int | None, Option(min=1, help="Read a sample.  [default: everything]")] = None,
    dtype: Dtype = "float32",
    as_json: Json = False,
    split: Annotated[
        Literal["validation", "test", "all"],
        Option(help="test is a data set's own test split. all is every document, even if it was trained on."),
    ] = "validation",
    benchmark: Annotated[
        list[str] | None, Option(metavar="FILE", help="Questions to score, with or without choices. Repeatable.")
    ] = None,
    sources: Sources = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with the replies side by side.")] = None,
    question_field: QuestionField = None,
    choices_field: ChoicesField = None,
    answer_field: AnswerField = None,
    distractor_field: DistractorField = None,
    answers_from: AnswersFrom = None,
) -> None:
    """Compare models by bits per byte, overall and by domain, and on questions.

    Example: nexa eval runs/papers --benchmark study/exam.jsonl --sources papers/
    """
    from nexa_ds.telemetry.logs import finite_only
    from nexa_ds.terminal import quiet_libraries, say

    models = [Path(path).expanduser() for path in model]
    if file := next(filter(Path.is_file, models), None):
        raise InputError(f"{file} is a file, not a model's folder. Give --data and --benchmark once for each file.")
    quiet_libraries()
    from nexa_ds.dashboard.replies_page import replies_page
    from nexa_ds.inference.evaluation import evaluate_models
    from nexa_ds.ingest.choices import question_fields
    from nexa_ds.ingest.questions import read_benchmarks
    from nexa_ds.storage.pages import check_page_path, write_page

    fields = question_fields(question_field, choices_field, answer_field, distractor_field, answers_from)
    texts, files = ([str(Path(one).expanduser()) for one in given or ()] for given in (data, benchmark))
    if html:
        check_page_path(html := html.expanduser())
        if not read_benchmarks(files, lambda notice: None, fields).free:
            raise InputError("--html shows replies to questions without choices. Pass a --benchmark that has some.")
    results, columns = [], []
    for result, own in evaluate_models(
        models, texts, dtype, seq_len, tokens_per_domain, split, files, fields, sources or (), with_parent=not as_json
    ):
        results.append(result)
        columns += own
        if as_json:
            print(json.dumps(finite_only(result)), flush=True)
    if not as_json:
        _print_one(results[0]) if len(models) == 1 else _print_several(results)
        for name in dict.fromkeys(column.benchmark for column in columns):
            _print_answers(name, [column for column in columns if column.benchmark == name])
    if html:
        write_page(html, replies_page(columns))
        say(f"Wrote {html}")


def _print_answers(name: str, columns: Sequence["Column"]) -> None:
    from nexa_ds.inference.free_answers import can_be_told_apart
    from nexa_ds.terminal import print_table, printable

    rows: list[list[str]] = []
    for column in columns:
        if not column.has_sources:
            rows.append([column.model])
        rows[-1].append(_accuracy(column.score(), "_with_sources" if column.has_sources else ""))
    header = [f"{name} ({len(columns[0].replies):,} questions)", "closed-book", "with sources"]
    print_table(header[: len(rows[0])], rows)
    print("A reply is right if its first 40 tokens hold an answer's words. ± is one standard error.")
    for first, second in combinations(columns, 2):
        if not can_be_told_apart(first, second):
            print(printable(f"Too close to tell on these questions: {first.label}, and {second.label}."))


def _with_choices(result: dict[str, Any]) -> dict[str, Any]:
    return {name: score for name, score in result.get("benchmarks", {}).items() if "chance" in score}


def _print_one(result: dict[str, Any]) -> None:
    import numpy as np

    from nexa_ds.terminal import print_table

    if "val_loss" in result:
        has_experts = np.shape(next(iter(result["expert_tokens"].values()), []))[-1] > 1
        rows = []
        for name, loss in result["val_loss_by_domain"].items():
            rows.append([name, f"{loss:.4f}", _bits(result, name)])
            if has_experts:
                shares = np.sum(result["expert_tokens"][name], 0) / np.sum(result["expert_tokens"][name])
                rows[-1].append(", ".join(f"{expert}: {shares[expert]:.0%}" for expert in np.argsort(-shares)[:4]))
        header = ["domain", "loss", "bits per byte", *(["most used experts"] if has_experts else [])]
        print_table(header, [*rows, ["all", f"{result['val_loss']:.4f}", _bits(result)]])
        if has_experts:
            dead = ", ".join(f"layer {layer} expert {expert}" for layer, expert in result["dead_experts"]) or "none"
            print(
                f"specialisation {result['specialisation']:.3f}; "
                f"busiest expert {result['busiest_expert_load']:.2f} x the mean load; dead experts: {dead}"
            )
        print(_scope([result]))
    if benchmarks := _with_choices(result):
        rows = [
            [name, _accuracy(one), f"{one['accuracy_norm']:.1%}", f"{one['chance']:.1%}", one["examples"]]
            for name, one in benchmarks.items()
        ]
        print_table(["benchmark", "accuracy", "by length", "chance", "questions"], rows)


def _print_several(results: Sequence[dict[str, Any]]) -> None:
    from nexa_ds.terminal import print_table

    rows = []
    if "val_loss" in results[0]:
        domains = sorted({name for result in results for name in result["bits_per_byte_by_domain"]})
        rows.append(["bits per byte", *map(_bits, results)])
        rows += [[f"  {name}", *(_bits(result, name) for result in results)] for name in domains]
        rows.append(["bytes scored", *(result["val_bytes"] for result in results)])
        rows.append(["context in tokens", *(result["seq_len"] for result in results)])
    for name, first in _with_choices(results[0]).items():
        rows.append(
            [f"{name} (chance {first['chance']:.0%})", *(_accuracy(one["benchmarks"][name]) for one in results)]
        )
    if rows:
        print_table(["", *(result["model"] for result in results)], rows)
        print(_scope(results) if "val_loss" in results[0] else "± is one standard error.")


def _scope(results: Sequence[dict[str, Any]]) -> str:
    first = results[0]
    text = "all documents" if first["split"] == "all" else f"the {first['split']} split"
    if len(results) == 1:
        text = f"{first['val_bytes']:,} bytes of {text}"
    if trained := first["trained_documents"]:
        text += f", {trained:,} of which were trained on, so this is no measure of held-out text"
    return f"On {text}. Fewer bits are better, and ± is one standard error."


def _bits(result: dict[str, Any], domain: str | None = None) -> str:
    keys = "bits_per_byte", "bits_per_byte_stderr"
    value, error = (result[key] if domain is None else result[f"{key}_by_domain"].get(domain) for key in keys)
    return "" if value is None else f"{value:.3f} ± " + ("    ?" if error is None else f"{error:.3f}")


def _accuracy(score: dict[str, Any], suffix: str = "") -> str:
    accuracy, error = score[f"accuracy{suffix}"], score[f"stderr{suffix}"]
    return f"{accuracy:.1%}" + ("" if error is None else f" ± {error:.1%}")
