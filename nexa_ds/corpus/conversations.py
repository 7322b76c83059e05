"""Count the conversations that do not fit in a chunk, before a run trains on them."""

from collections.abc import Collection, Sequence

import numpy as np

from nexa_ds.config.nexa_section import Batch
from nexa_ds.corpus.chunks import chunks_starting_in
from nexa_ds.corpus.store import Corpus, Shard, Split
from nexa_ds.errors import InputError
from nexa_ds.tokenizer.encoding import UNTRAINED


def check_conversations(domains: Sequence[str], split: Split, used: Sequence[str], batch: Batch) -> list[str]:
    """Return a notice for each domain with conversations that are cut. Raise if that leaves nothing to train on."""
    notices = []
    for name, shards in zip(domains, split.by_domain, strict=True):
        if name not in used or not (own := [shard for shard in shards if shard.has_conversations]):
            continue
        is_released = not all(shard.keeps_prompts for shard in own)
        if batch.seq_len_warmup and not is_released:
            raise InputError(
                f"nexa.batch.seq_len_warmup would cut the responses of {name} from their prompts. Unset it."
            )
        total, long, lost, longest = np.array([count_long_conversations(shard, split.seq_len) for shard in own]).T
        if not long.any():
            continue
        problem = (
            f"{long.sum():,} of the {total.sum():,} documents of {name} are conversations longer than "
            f"nexa.batch.seq_len ({split.seq_len:,}), with up to {longest.max():,} tokens"
        )
        if is_released:
            notices.append(
                f"Warning: {problem}, so responses lose their prompts. Raise it, or prepare the corpus again."
            )
        elif lost.sum() == total.sum() and len(own) == len(shards):
            raise InputError(f"{problem}, and no response begins within it. Raise nexa.batch.seq_len.")
        else:
            notices.append(
                f"Warning: {problem}. {lost.sum():,} are left out, since the prompt alone fills it, and the rest lose "
                "their ends. Raise it to train on all."
            )
    return notices


def longest_conversation(corpus: Corpus, domains: Collection[str]) -> int:
    """The tokens of the longest conversation in these domains, in either split, or 0."""
    longest = 0
    for split in ("train", "validation"):
        for name, shards in zip(corpus.domains, corpus.shards[split], strict=True):
            for shard in (shard for shard in shards if name in domains and shard.has_conversations):
                for starts, ends in shard.bounds():
                    is_conversation = shard.arrays[1].take(starts) >= UNTRAINED
                    longest = max(longest, int((ends - starts)[is_conversation].max(initial=0)))
    return longest


def count_long_conversations(shard: Shard, seq_len: int) -> tuple[int, ...]:
    """Documents, conversations that are too long, those without a reply in their first chunk, and the longest."""
    if seq_len not in shard.long_conversations:
        marks, long, lost, longest = shard.arrays[1], 0, 0, 0
        for bounds in shard.bounds():
            for start, end in np.stack(bounds, 1)[bounds[1] - bounds[0] > seq_len].tolist():
                if marks[start] >= UNTRAINED:
                    (first,) = chunks_starting_in(marks, range(start, end), range(start, start + 1), seq_len)
                    lost += bool(marks[start : first.stop + 1].min() >= UNTRAINED)
                    long, longest = long + 1, max(longest, end - start)
        shard.long_conversations[seq_len] = len(shard.arrays[2]), long, lost, longest
    return shard.long_conversations[seq_len]
