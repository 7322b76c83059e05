import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from nexa_ds.cli.options import Command, Dtype, Json, Model

app = Typer(
    help=(
        "Make a scientific task's data, or score a model on it.\n\nExample: "
        "nexa task make physics --out corpora/physics"
    ),
    no_args_is_help=True,
    rich_markup_mode=None,
)
Name = Annotated[str, Argument(metavar="TASK", help="protein, physics, symbolic, reasoning, or FILE.py:CLASS.")]


@app.command(cls=Command)
def make(
    name: Name,
    out: Annotated[Path, Option(metavar="FOLDER", help="Where train.jsonl and test.jsonl go.", show_default=False)],
    source: Annotated[Path | None, Option(metavar="FILE", help="Labelled data, for protein and reasoning.")] = None,
    count: Annotated[int | None, Option(min=2, help="Total examples.  [default: the task's own]")] = None,
    test_fraction: Annotated[float, Option(min=0, max=1, help="The fraction held out.")] = 0.1,
    seed: int = 0,
) -> None:
    """Write a task's training and test examples.

    Example: nexa task make protein --source cb513.csv --out corpora/protein
    """
    from nexa_ds.tasks.files import make_task

    train, test = make_task(name, out, source, count, test_fraction, seed)
    print(f"Wrote {train:,} training and {test:,} test examples. Next: nexa pretrain --data {out / 'train.jsonl'}")


@app.command(cls=Command)
def score(
    name: Name,
    model: Model,
    data: Annotated[Path, Option(metavar="FOLDER", help="The --out of `nexa task make`.", show_default=False)],
    limit: Annotated[int | None, Option(min=1, help="Score at most this many test examples.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: the task's own.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Default: FOLDER/score.html.")] = None,
    dtype: Dtype = "auto",
    as_json: Json = False,
) -> None:
    """Score a model on held-out examples, beside a naive baseline, with a plot.

    Example: nexa task score protein runs/protein --data corpora/protein
    """
    from nexa_ds.storage.pages import check_page_path
    from nexa_ds.tasks.files import find_task, read_examples
    from nexa_ds.terminal import print_table, quiet_libraries, say

    quiet_libraries()
    task, train, test = find_task(name), read_examples(data / "train.jsonl"), read_examples(data / "test.jsonl")[:limit]
    plot = (plot or data / "score.html").expanduser()
    check_page_path(plot)
    from nexa_ds import Generator, Sampling
    from nexa_ds.tasks.plot import write_plot
    from nexa_ds.tokenizer.chat import without_reasoning

    sampling = Sampling(max_new_tokens or task.max_new_tokens)
    completions = Generator(model, dtype).generate([example.prompt for example in test], sampling, chat=True)
    result = task.score(test, [without_reasoning(one.completion) for one in completions], train)
    write_plot(result, f"{name.rpartition(':')[2]}: {len(test):,} held-out examples", plot)
    if as_json:
        print(
            json.dumps(
                {
                    "examples": len(test),
                    "model": result.model,
                    "baseline": result.baseline,
                    "baseline_name": result.baseline_name,
                }
            )
        )
    else:
        rows = [(metric, f"{value:.4f}", f"{result.baseline[metric]:.4f}") for metric, value in result.model.items()]
        print_table([f"{len(test):,} examples", "model", result.baseline_name], rows)
    say(f"Wrote {plot}")
