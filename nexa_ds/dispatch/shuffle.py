"""The order of one domain's text, in a run whose corpora may change.

A domain's shards form groups: those that joined the run together. Each group has its own shuffle, which never changes.
A pass over the domain interleaves the groups so that all of them end together. So known text goes on in its order when
more is added, and none repeats before all of it is used up.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nexa_ds.keys import blocks, key64

ABSENT = -1  # the place of a slot whose shard is no longer in the corpus
_ROUNDS = 6
_BLOCK = 4096  # indices permuted at once, since cycle-walking takes about as many array calls for any number
_FEW = 16  # up to this size, `permute` is faster than arrays


class _Group(NamedTuple):
    """Shards that are shuffled together."""

    key: int | str  # seeds the shuffle; for the corpus that a run began with, it is the domain's index there
    shards: dict[str, int]  # tokens by `Shard.identity`


class _Period(NamedTuple):
    """From the domain's slot `start` on, these groups are read."""

    start: int
    groups: list[int]


@dataclass(frozen=True)
class DomainHistory:
    """Which text a domain has had, and from when. Checkpoints hold it as JSON."""

    groups: list[_Group]
    stages: list[_Period]

    @classmethod
    def start(cls, key: int | str, shards: Mapping[str, int]) -> "DomainHistory":
        return cls([_Group(key, dict(shards))], [_Period(0, [0])])

    def with_shards(self, shards: Mapping[str, int], from_slot: int) -> "DomainHistory":
        """The history of a domain that has `shards` from `from_slot` on."""
        groups = list(self.groups)
        if new := {name: size for name, size in shards.items() if all(name not in group.shards for group in groups)}:
            groups.append(_Group(f"{groups[0].key}+{len(groups)}", new))
        present = [index for index, group in enumerate(groups) if group.shards.keys() & shards.keys()]
        if not present or present == self.stages[-1].groups:
            return self
        earlier = [stage for stage in self.stages if stage.start < from_slot]
        return DomainHistory(groups, [*earlier, _Period(from_slot, present)])

    def rescaled(self, old_seq_len: int, seq_len: int) -> "DomainHistory":
        stages = [stage._replace(start=stage.start * old_seq_len // seq_len) for stage in self.stages]
        return DomainHistory(self.groups, stages)


class _Place(NamedTuple):
    """How far a group has been read. `done` reaches the group's size while the others finish the pass."""

    epoch: int = 0
    done: int = 0


class _Stretch(NamedTuple):
    """Slots `start` to `stop` of a pass, which takes each group from its place to the end of its epoch."""

    places: dict[int, _Place]
    start: int
    stop: int


class DomainOrder:
    """Maps the number of slots that a run has read of a domain to the next one's place in `shards`."""

    def __init__(self, history: DomainHistory, shards: Mapping[str, int], seq_len: int, seed: int) -> None:
        def firsts(own: Mapping[str, int]) -> list[int]:
            return [0, *accumulate(-(-tokens // seq_len) for tokens in own.values())]

        self._history, self._seed, now = history, seed, dict(zip(shards, firsts(shards), strict=False))
        self._firsts = [np.array(firsts(group.shards)) for group in history.groups]
        self._firsts_now = [np.array([now.get(name, ABSENT) for name in group.shards]) for group in history.groups]
        self._sizes = [int(own[-1]) for own in self._firsts]
        self._permutations = [lru_cache(2)(partial(_Permutation, size)) for size in self._sizes]
        self._starts = [stage.start for stage in history.stages]
        self._places = [dict.fromkeys(range(len(history.groups)), _Place())]  # at the start of each stage
        for stage, stop in enumerate(self._starts[1:]):
            places = dict(self._places[-1])
            for last in self._stretches(stage, stop - 1, 1) if stop > self._starts[stage] else ():
                taken = _interleaved(np.array(last.stop), self._left(last.places))
                places |= {
                    group: place._replace(done=place.done + int(count))
                    for (group, place), count in zip(last.places.items(), taken, strict=True)
                }
            self._places.append(places)

    def slots(self, first: int, count: int) -> np.ndarray:
        """The places of the `count` slots that follow the `first`."""
        found, stop = [], first + count
        while first < stop:
            stage = bisect_right(self._starts, first) - 1
            end = min([stop, *self._starts[stage + 1 : stage + 2]])
            found += [self._read(stretch) for stretch in self._stretches(stage, first, end - first)]
            first = end
        return np.concatenate(found)

    def _left(self, places: dict[int, _Place]) -> list[int]:
        return [self._sizes[group] - place.done for group, place in places.items()]

    def _stretches(self, stage: int, first: int, count: int) -> Iterator[_Stretch]:
        """Split a range of a stage's slots by pass. The stage's first pass ends the one that was under way."""
        places = {group: self._places[stage][group] for group in self._history.stages[stage].groups}
        left, start = sum(self._left(places)), first - self._starts[stage]
        if start < left:
            yield _Stretch(places, start, min(left, start + count))
        beyond, whole = max(0, start - left), sum(self._sizes[group] for group in places)
        for passes, within, _, taken in blocks(beyond, start + count - left - beyond, whole):
            later = {group: _Place(place.epoch + 1 + passes) for group, place in places.items()}
            yield _Stretch(later, within, within + taken)

    def _read(self, stretch: _Stretch) -> np.ndarray:
        found = np.empty(stretch.stop - stretch.start, np.int64)
        counts = _interleaved(np.arange(stretch.start, stretch.stop + 1), self._left(stretch.places))
        for (group, place), taken in zip(stretch.places.items(), counts, strict=True):
            start, stop = place.done + int(taken[0]), place.done + int(taken[-1])
            if start < stop:
                key = key64(self._seed, self._history.groups[group].key, place.epoch)
                own = self._permutations[group](key).between(start, stop)
                shard = self._firsts[group].searchsorted(own, side="right") - 1
                now = self._firsts_now[group][shard]
                found[taken[1:] > taken[:-1]] = np.where(now == ABSENT, ABSENT, now + own - self._firsts[group][shard])
        return found


def _interleaved(taken: np.ndarray, sizes: Sequence[int]) -> Iterator[np.ndarray]:
    """For groups of `sizes` that are evenly interleaved, how many of each are among the first `taken` of all."""
    rest = sum(sizes)
    for size in sizes:
        own = taken if size == rest else taken * size // rest
        yield own
        taken, rest = taken - own, rest - size


def permute(index: int, size: int, key: int) -> int:
    """Map `index` through the permutation of range(size) that `key` seeds: a Feistel network with cycle-walking."""
    half = _half_bits(size)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (key64(key, round_number, right) & mask)
        index = left << half | right
        if index < size:
            return index


class _Permutation:
    """Vectorized `permute` for ranges of indices. Each round is hashed once, into a table of about √size entries."""

    def __init__(self, size: int, key: int) -> None:
        self._size, self._key, self._half = size, key, _half_bits(size)
        halves = range(1 << self._half if size > _FEW else 0)
        self._rounds = [
            np.array([key64(key, round_number, right) % len(halves) for right in halves], np.int32)
            for round_number in range(_ROUNDS)
        ]
        self._block = lru_cache(2)(partial(_permute_block, size, self._half, self._rounds))

    def between(self, start: int, stop: int) -> np.ndarray:
        """Where each index of range(start, stop) goes."""
        if self._size <= _FEW:
            return np.array([permute(index, self._size, self._key) for index in range(start, stop)])
        pieces = blocks(start, stop - start, _BLOCK)
        return np.concatenate([self._block(block)[within : within + count] for block, within, _, count in pieces])


def _half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def _permute_block(size: int, half: int, rounds: list[np.ndarray], block: int) -> np.ndarray:
    values = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK))
    walking = np.arange(len(values))
    while len(walking):
        left, right = np.divmod(values[walking], 1 << half)
        for table in rounds:
            left, right = right, left ^ table.take(right)
        values[walking] = moved = left << half | right
        walking = walking[moved >= size]
    return values
