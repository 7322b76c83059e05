"""Questions with worked solutions, scored by exact match of the final answer."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from random import Random
from statistics import mean

from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading, read_file
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.tasks.base import Example, Score, Task
from nexa_ds.terminal import say
from nexa_ds.tokenizer.chat import without_reasoning
from nexa_ds.tokenizer.encoding import Document

_MARKED = (r"####\s*(.+)", r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", r"(?i)\banswer(?: is:?|:)\s*(.+)")
_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3})+|\d{1,50})(\.\d{1,50}|/[1-9]\d{0,50})?|\.\d{1,50})")


def final_answer(response: str) -> str:
    """Extract the answer: what follows GSM8K's ####, a \\boxed{}, or "the answer is"; else the last line.

    Numbers are normalised, so equal values compare equal.
    """
    text = without_reasoning(response).strip()
    marked = next((found[-1] for pattern in _MARKED if (found := re.findall(pattern, text))), text.rpartition("\n")[2])
    answer = " ".join(marked.replace("$", "").split()).rstrip(".").lower()
    return str(Fraction(answer.replace(",", ""))) if _NUMBER.fullmatch(answer) else answer


class Reasoning(Task):
    """Chain-of-thought questions from the user's records, such as GSM8K's, or by default step-by-step sums."""

    max_new_tokens = 256

    def examples(self, random: Random, source: Path | None) -> Iterator[Example]:
        if source:
            yield from _from_file(source)
            return
        while True:
            numbers = [random.randint(1, 9) for _ in range(random.randint(3, 5))]
            totals = [sum(numbers[: count + 1]) for count in range(len(numbers))]
            steps = (
                f"{before}+{number}={after}"
                for before, number, after in zip(totals, numbers[1:], totals[1:], strict=False)
            )
            yield Example("+".join(map(str, numbers)), f"#### {totals[-1]}", "\n".join(steps))

    def score(self, test: Sequence[Example], answers: Sequence[str], train: Sequence[Example]) -> Score:
        truths = [final_answer(example.response) for example in test]
        common = Counter(final_answer(example.response) for example in train).most_common(1)[0][0]
        right = mean(final_answer(answer) == truth for answer, truth in zip(answers, truths, strict=True))
        naive = mean(truth == common for truth in truths)
        return Score({"exact_match": float(right)}, {"exact_match": float(naive)}, "the most common training answer")


def _from_file(path: Path) -> Iterator[Example]:
    for source in find_sources([str(path)], say):
        for document, *_ in read_file(source, Reading(), say, None):
            assert isinstance(document, Document)
            turn = re.fullmatch(r"(?s)User:\n(.*)\nAssistant:\n", document.spans[0].text)
            if len(document.spans) != 2 or not turn:
                raise InputError(f"{source.path} must hold one question and one answer a record, as GSM8K does.")
            reply = document.messages[-1]
            answer, steps = re.sub(r"<<[^<>\n]*>>", "", reply["content"]), reply.get("reasoning_content", "")
            if not steps and (worked := re.fullmatch(r"(?s)(.*\S)\s*(####[^\n]*)\s*", answer)):  # GSM8K's layout
                steps, answer = worked.groups()
            yield Example(turn[1], answer, steps)
