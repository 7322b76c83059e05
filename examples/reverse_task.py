from nexa_ds.tasks.base import Example, Score, Task


class Reverse(Task):
    """Write a strand of DNA backwards."""

    def examples(self, random, source):
        while True:
            bases = random.choices("ACGT", k=8)
            yield Example(prompt=" ".join(bases), response=" ".join(reversed(bases)))

    def score(self, test, answers, train):
        right = sum(answer == one.response for answer, one in zip(answers, test, strict=True))
        unchanged = sum(one.prompt == one.response for one in test)
        return Score({"accuracy": right / len(test)}, {"accuracy": unchanged / len(test)}, "copying the prompt")
