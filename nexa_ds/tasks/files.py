"""Find a task, and write and read its folder: train.jsonl for `nexa prepare`, and test.jsonl."""

import glob
import importlib.util
import json
import sys
from dataclasses import asdict
from importlib import import_module
from itertools import islice
from pathlib import Path
from random import Random

from nexa_ds.arguments import check_number
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.ingest.fields import HELD_OUT
from nexa_ds.keys import key64
from nexa_ds.storage.files import drafting, is_vacant, publish, write_text
from nexa_ds.tasks.base import Example, Task

BUILT_IN = {"protein": "Protein", "physics": "Physics", "symbolic": "Symbolic", "reasoning": "Reasoning"}


def find_task(name: str) -> Task:
    """Instantiate a task from a built-in name or FILE.py:CLASS."""
    if name in BUILT_IN:
        return getattr(import_module(f"nexa_ds.tasks.{name}"), BUILT_IN[name])()
    file, _, kind = name.rpartition(":")
    spec = importlib.util.spec_from_file_location("nexa_user_task", file) if Path(file).is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(f"{name} is neither a built-in task nor FILE.py:CLASS. {did_you_mean(name, BUILT_IN)}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found = getattr(module, kind, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{file} has no Task called {kind}. Subclass nexa_ds.tasks.base.Task there.")
    return found()


def make_task(
    name: str, out: Path, source: Path | None, count: int | None, test_fraction: float, seed: int
) -> tuple[int, int]:
    """Write train.jsonl and test.jsonl, and return their sizes. No test prompt or group occurs in training."""
    check_number("--count", count, 0, 10**9)
    task = find_task(name)
    if source and name in ("physics", "symbolic"):
        raise InputError(f"The {name} task makes its own examples, and would not read {source}. Leave out --source.")
    if source and not source.exists() and not glob.has_magic(str(source)):
        raise InputError(f"--source {source} does not exist. Check the path.")
    if not is_vacant(out):
        raise InputError(f"{out} already exists. Choose another --out, or remove it.")
    train: list[Example] = []
    test: list[Example] = []
    for example in islice(task.examples(Random(seed), source), count or task.default_count):
        (test if key64(seed, example.group or example.prompt) < test_fraction * 2**64 else train).append(example)
    held_out = {example.prompt for example in test}
    train = [example for example in train if example.prompt not in held_out]
    if not train or not test:
        raise InputError(
            f"That leaves {len(train)} examples to train on and {len(test)} to test. Give more, "
            "or change --test-fraction."
        )
    with drafting(out.resolve()) as draft:
        if not is_vacant(out):
            raise InputError(f"Another job has written {out} meanwhile. Choose another --out.")
        draft.mkdir()
        for split, examples in (("train", train), ("test", test)):
            labels = {"domain": name.rpartition(":")[2]} | ({HELD_OUT: True} if split == "test" else {})
            write_text(draft / f"{split}.jsonl", "".join(json.dumps(asdict(one) | labels) + "\n" for one in examples))
        if out.exists():  # it may be somebody's working directory
            for split in ("test", "train"):
                (draft / f"{split}.jsonl").rename(out / f"{split}.jsonl")
        else:
            publish(draft, out.resolve())
    return len(train), len(test)


def read_examples(path: Path) -> list[Example]:
    """Read a file that `make_task` wrote."""
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        return [
            Example(**{key: value for key, value in row.items() if key not in ("domain", HELD_OUT)}) for row in rows
        ]
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a task's file ({error}). Give the --out of `nexa task make`.") from None
