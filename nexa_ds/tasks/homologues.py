"""Group protein chains that are close homologues, so that no test chain has a near-copy in training."""

from collections import Counter, defaultdict
from collections.abc import Iterable

_WORD = 6  # residues
_SHARED_FRACTION = 0.1  # of the shorter chain's words; about 70% identity
_SHARED_WORDS = 20  # more than a purification tag has
_CHAINS_A_WORD = 16  # a large family joins through its first members, which keeps the work linear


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
