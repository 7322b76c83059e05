"""Decide what a corpus holds out, once all its documents are known.

Each document comes with a split: its data set's, or a random draw. Three things then change it. Copies of test
documents leave the corpus. Small domains hold out passages in place of long documents. And a document that shares text
with the training split joins it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nexa_ds.corpus.blocks import concatenated_ranges
from nexa_ds.corpus.sketches import Hashes, Overlap, Sketches
from nexa_ds.ingest.draft import DraftShard
from nexa_ds.ingest.passages import LONG_WORDS, Cut, LongDocuments
from nexa_ds.tokenizer.tokenizer import Tokenizer

_SMALL_TOKENS, _SMALL_DOCUMENTS = 2**22, 1000  # of all small domains together, and of each
_FEWEST_WORDS = 1000  # in the long documents of a domain that gives passages
_STAND_INS = 16  # documents to try, for a domain in which the draw holds nothing out
_MOST_OWNERS = 4  # a gram in more test documents is part of a template


@dataclass(eq=False)
class Fate:
    """What becomes of each document of a draft's shard."""

    domain: str
    split: str
    shard: DraftShard
    is_held: np.ndarray  # for validation
    copies: dict[int, tuple["Fate", int]] = field(default_factory=dict)  # dropped, each for this held-out document
    cuts: dict[int, Cut] = field(default_factory=dict)

    @property
    def is_whole(self) -> np.ndarray:
        stays = np.ones(self.shard.count, bool)
        stays[[*self.copies, *self.cuts]] = False
        return stays

    @property
    def is_free(self) -> np.ndarray:
        """Whether it may go to either split."""
        return self.is_whole & ~self.shard.rows["given"]


def decide_fates(fates: Sequence[Fate], tokenizer: Tokenizer, fraction: float, parts: int) -> None:
    """Fill in the fates of a draft's documents. Of a corpus in `parts`, this is one."""
    _drop_copies_of_given(fates)
    by_domain: dict[str, list[Fate]] = {}
    for fate in fates:
        if fate.split != "test":
            by_domain.setdefault(fate.domain, []).append(fate)
    drawn = [own for own in by_domain.values() if not any(fate.shard.rows["given"][fate.is_held].any() for fate in own)]
    if fraction:
        _cut_passages(_small(drawn, _SMALL_TOKENS // parts), fates, tokenizer, fraction)
    for own in drawn:
        _keep_one_for_training(own)
    _keep_splits_apart(fates, drawn if fraction and parts == 1 else [])


def _drop_copies_of_given(fates: Sequence[Fate]) -> None:
    """Drop each document that copies one of a data set's own test or validation split, or half of it."""
    chosen = [(fate, fate.shard.rows["given"] & (fate.split != "train")) for fate in fates]
    places = [(fate, index) for fate, own in chosen for index in np.flatnonzero(own).tolist()]
    if not places:
        return
    given = _sketches_of(chosen)
    by_id = dict(zip(given.ids.tolist(), range(len(places)), strict=True))
    order = given.grams.argsort()
    grams, owners = given.grams[order], given.owners[order]
    for fate, own in chosen:
        for indices, block in fate.shard.sketches(~own):
            firsts, stops = (grams.searchsorted(block.grams, side) for side in ("left", "right"))
            counts = np.where(stops - firsts > _MOST_OWNERS, 0, stops - firsts)
            pairs = block.owners.repeat(counts) * len(places) + owners[concatenated_ranges(firsts, counts)]
            pairs, shared = np.unique(pairs, return_counts=True)
            documents, originals = np.divmod(pairs, len(places))
            is_copy = (shared > 1) & (2 * shared >= np.minimum(block.counts[documents], given.counts[originals]))
            is_copy &= fate.shard.rows["words"][indices[documents]] > 0  # one reply may suit many prompts
            found = dict(zip(documents[is_copy].tolist(), originals[is_copy].tolist(), strict=True))
            found |= {at: by_id[int(block.ids[at])] for at in np.flatnonzero(np.isin(block.ids, given.ids)).tolist()}
            fate.copies |= {int(indices[at]): places[original] for at, original in found.items()}


def _small(domains: Sequence[list[Fate]], tokens: int) -> list[list[Fate]]:
    """The domains whose documents are too few to spare any whole, smallest first, within a budget of `tokens`."""
    small = []
    for own in sorted(domains, key=lambda own: sum(fate.shard.edges[-1] for fate in own)):
        words = np.concatenate([fate.shard.rows["words"][_is_long(fate)] for fate in own])
        size = sum(np.diff(fate.shard.edges)[_is_long(fate)].sum() for fate in own)
        if words.sum() >= _FEWEST_WORDS and len(words) <= _SMALL_DOCUMENTS and size <= tokens:
            small.append(own)
            tokens -= size
    return small


def _is_long(fate: Fate) -> np.ndarray:
    return fate.is_free & (fate.shard.rows["words"] >= LONG_WORDS)


def _cut_passages(small: Sequence[list[Fate]], fates: Sequence[Fate], tokenizer: Tokenizer, fraction: float) -> None:
    others = {fate: fate.is_whole for fate in fates}
    places, domains = [], []
    for domain, own in enumerate(small):
        for fate in own:
            is_long = _is_long(fate)
            fate.is_held &= ~is_long
            others[fate] &= ~is_long
            places += [(fate, index) for index in np.flatnonzero(is_long).tolist()]
            domains += [domain] * int(is_long.sum())
    if not places:
        return

    def is_trained_elsewhere(passages: Sketches) -> np.ndarray:
        return Overlap(passages).add(_hashes_of([(fate, others[fate]) for fate in fates])).trained()

    documents = LongDocuments([fate.shard.encoded(index) for fate, index in places], domains, tokenizer)
    for at, cut in documents.hold_out(fraction, is_trained_elsewhere).items():
        fate, index = places[at]
        fate.cuts[index] = cut


def _keep_one_for_training(own: Sequence[Fate]) -> None:
    if not any(fate.cuts or (fate.is_whole & ~fate.is_held).any() for fate in own):
        for fate in own:
            fate.is_held[np.flatnonzero(fate.is_whole)[-1:]] = False


def _keep_splits_apart(fates: Sequence[Fate], in_need: Sequence[list[Fate]]) -> None:
    """Give up each drawn document that shares text with training. A domain `in_need` left with none gets another."""
    fates = [fate for fate in fates if fate.split != "test"]
    pools = {fate: fate.is_free & fate.is_held for fate in fates}
    for own in in_need:
        _add_stand_ins(own, pools)
    chosen = [(fate, pools[fate]) for fate in fates]
    pool = _sketches_of(chosen)
    rest = Overlap(pool).add(_hashes_of([(fate, fate.is_whole & ~fate.is_held & ~own) for fate, own in chosen]))
    rest.add(remainder_of(cut).hashes() for fate in fates for cut in fate.cuts.values())

    def apart(held: np.ndarray) -> np.ndarray:
        """What is left of `held`, since each document that joins training may pull others after it."""
        overlap, joining = rest.copy(), ~held
        while (joining := held & overlap.add([pool.where(joining).hashes()]).trained()).any():
            held = held & ~joining
        return held

    held = apart(np.concatenate([np.zeros(0, bool), *(fate.is_held[own] for fate, own in chosen)]))
    numbers = {fate.domain: number for number, fate in enumerate(fates)}
    domains = np.repeat([numbers[fate.domain] for fate in fates], [own.sum() for _, own in chosen])
    draws = pool.draws()
    sizes = {numbers[own[0].domain]: sum(fate.is_whole.sum() for fate in own) for own in in_need if _lacks_cuts(own)}
    for attempt in range(_STAND_INS):
        trial = held.copy()
        for number, size in sizes.items():
            own = domains == number
            if not held[own].any() and attempt < len(lowest := np.unique(draws[own])):
                with_copies = own & (draws == lowest[attempt])
                trial |= with_copies & (with_copies.sum() < size)
        if (trial == held).all():
            break
        held = apart(trial)
    for (fate, own), result in zip(chosen, np.split(held, np.cumsum([own.sum() for _, own in chosen])), strict=False):
        fate.is_held[own] = result


def _lacks_cuts(own: Sequence[Fate]) -> bool:
    return not any(fate.cuts for fate in own)


def _add_stand_ins(own: Sequence[Fate], pools: dict[Fate, np.ndarray]) -> None:
    """Add the training documents that came closest to being drawn."""
    if _lacks_cuts(own):
        for fate in own:
            draws = np.full(fate.shard.count, np.inf)
            for indices, block in fate.shard.sketches(fate.is_free & ~fate.is_held):
                draws[indices] = block.draws()
            lowest = draws.argsort(kind="stable")[: 4 * _STAND_INS]
            pools[fate][lowest[np.isfinite(draws[lowest])]] = True


def remainder_of(cut: Cut) -> Sketches:
    return cut.sketches.where(np.arange(len(cut.pieces)) == 0)


def _sketches_of(chosen: Sequence[tuple[Fate, np.ndarray]]) -> Sketches:
    return Sketches.joined([block for fate, own in chosen for _, block in fate.shard.sketches(own)])


def _hashes_of(chosen: Sequence[tuple[Fate, np.ndarray]]) -> Iterator[Hashes]:
    return (block.hashes() for fate, own in chosen for _, block in fate.shard.sketches(own))
