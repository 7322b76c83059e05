"""Protein secondary structure: helix, strand or coil for each residue. This is not 3-D structure prediction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from statistics import mean

from nexa_ds.errors import InputError
from nexa_ds.ingest.columns import read_columns
from nexa_ds.keys import key64
from nexa_ds.tasks.base import Example, Score, Task
from nexa_ds.terminal import say

_REACH = 6  # residues on each side
_SEQUENCE = ("input", "sequence", "seq", "primary")
_LABELS = ("dssp3", "sst3", "ss3", "q3", "structure", "labels", "dssp8", "sst8", "ss8", "q8")
_THREE_STATES = dict.fromkeys("HGI", "H") | dict.fromkeys("EB", "E") | dict.fromkeys("CTSLP-_~", "C")
_WORD = 6  # residues
_SHARED_FRACTION = 0.1  # of the shorter chain's words; about 70% identity
_SHARED_WORDS = 20  # more than a purification tag has
_CHAINS_A_WORD = 16  # a large family joins through its first members, which keeps the work linear


class Protein(Task):
    """Secondary-structure prediction per residue. A prompt lists its neighbours, furthest first, then the residue."""

    max_new_tokens = 1
    default_count = None

    def examples(self, random: Random, source: Path | None) -> Iterator[Example]:
        if source is None:
            raise InputError("The protein task needs --source: a table with a `sequence` and a `dssp3` column.")
        rows = []
        for line, cells in read_columns(source, say, _SEQUENCE, _LABELS):
            chain, labels = ("".join(cell.split()).upper() for cell in cells)
            if len(chain) != len(labels) or not set(labels) <= set(_THREE_STATES):
                raise InputError(
                    f"{source}:{line}: {len(chain)} residues need as many DSSP letters, such as H, E and C."
                )
            rows.append((chain, labels))
        family = families(chain for chain, _ in rows)
        for chain, labels in rows:
            padded, group = "_" * _REACH + chain + "_" * _REACH, f"{key64(family[chain]):016x}"
            for at, label in enumerate(labels, _REACH):
                around = [padded[at + side * far] for far in range(_REACH, 0, -1) for side in (-1, 1)]
                yield Example(" ".join([*around, padded[at]]), _THREE_STATES[label], group=group)

    def score(self, test: Sequence[Example], answers: Sequence[str], train: Sequence[Example]) -> Score:
        seen: dict[str, Counter[str]] = defaultdict(Counter)
        for example in train:
            seen[example.prompt[-1]][example.response] += 1
        naive = [(seen[example.prompt[-1]].most_common(1) or [("C", 0)])[0][0] for example in test]
        hits = {
            name: [guess.strip() == example.response for guess, example in zip(guesses, test, strict=True)]
            for name, guesses in (("model", answers), ("baseline", naive))
        }
        chains = defaultdict(list)
        for index, example in enumerate(test):
            chains[example.group].append(index)
        curves = {
            name: sorted(mean(own[index] for index in chain) for chain in chains.values()) for name, own in hits.items()
        }
        accuracy = [{"three_state_accuracy": float(mean(own))} for own in hits.values()]
        return Score(
            accuracy[0], accuracy[1], "the best answer per amino acid", {"Accuracy of each family, sorted": curves}
        )


def families(chains: Iterable[str]) -> dict[str, str]:
    """Map each chain to the first one of its family."""
    ordered = list(dict.fromkeys(chains))
    parents, sizes = list(range(len(ordered))), []
    holders: dict[str, list[int]] = defaultdict(list)

    def first(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, chain in enumerate(ordered):
        words = {chain[at : at + _WORD] for at in range(len(chain) - _WORD + 1)}
        sizes.append(len(words))
        for other, shared in Counter(other for word in words for other in holders[word]).items():
            shorter = min(sizes[index], sizes[other])
            if shared >= max(_SHARED_FRACTION * shorter, min(_SHARED_WORDS, shorter / 2)):
                earlier, later = sorted((first(other), first(index)))
                parents[later] = earlier
        for word in words:
            if len(holders[word]) < _CHAINS_A_WORD:
                holders[word].append(index)
    return {chain: ordered[first(index)] for index, chain in enumerate(ordered)}
