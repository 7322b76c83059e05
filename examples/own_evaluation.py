"""Ask the model two-way questions at each evaluation. Usage: own_evaluation.py DATA RUN"""

import sys

from nexa_ds import Trainer

QUESTIONS = [  # a prompt, its right ending and a wrong one
    ("Force is mass times", " acceleration", " membrane"),
    ("An enzyme is a", " protein", " wave"),
    ("An acid reacts with a", " base", " gene"),
]


def accuracy(score):
    """Return the share of prompts after which the right ending is the more likely one."""
    right = score([(prompt, ending) for prompt, ending, _ in QUESTIONS])
    wrong = score([(prompt, ending) for prompt, _, ending in QUESTIONS])
    return sum(good > bad for good, bad in zip(right, wrong, strict=True)) / len(QUESTIONS)


if __name__ == "__main__":
    overrides = {"nexa.batch.tokens": 1024, "nexa.eval.every": 6}
    metrics = Trainer("tiny", sys.argv[1], sys.argv[2], 12, overrides, evaluations={"accuracy": accuracy}).train()
    print(metrics["custom"]["accuracy"])
