"""`nexa eval`: validation loss and expert use of a stored model, in one process."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nexa_ds.batching.packing import pack
from nexa_ds.batching.split import split_step
from nexa_ds.checkpoint.lineage import _run_of
from nexa_ds.corpus.kept import _saved_corpus
from nexa_ds.corpus.locate import _check_tokenizer, locate_corpus
from nexa_ds.corpus.prepare import Options
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import validation_chunks
from nexa_ds.errors import InputError
from nexa_ds.inference.preload import preload
from nexa_ds.model.attention import choose_attention
from nexa_ds.model.objective import Objective, TokenSums
from nexa_ds.model.routing import ownership
from nexa_ds.telemetry.terminal import say

_MICRO_TOKENS = 4096


@torch.no_grad()
def evaluate(
    path: Path,
    data: Sequence[str],
    dtype: str = "float32",
    seq_len: int | None = None,
    tokens_per_domain: int | None = None,
) -> dict[str, Any]:
    """Evaluate a stored model on the validation split of `data`, or by default of the corpus it was trained on."""
    model, stored = preload(path, dtype)
    context = stored.model._longest_chunk
    seq_len = seq_len or stored.seq_len
    if seq_len > context:
        raise InputError(f"--seq-len {seq_len} exceeds the model's context or sliding window of {context}. Lower it.")
    if not data and not stored.manifest:
        raise InputError(f"{path} does not record its corpus. Pass --data CORPUS.")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = data or list(map(str, _saved_corpus(stored.manifest["corpus"], _run_of(stored.path))))
        corpus = Corpus(locate_corpus(inputs, Path(scratch), Options(tokenizer=str(stored.path)), say))
        if data or corpus.tokenizer_fingerprint != stored.tokenizer.fingerprint:
            _check_tokenizer(corpus.paths, stored.tokenizer, path)
        chunks = validation_chunks(corpus.split("validation", seq_len), tokens_per_domain)
    if not chunks:
        raise InputError("The corpus has no validation documents. Prepare it with more than one document a domain.")
    device, experts = model.device, stored.model.num_experts
    objective = Objective(
        model, choose_attention(device, model.dtype).bind, ownership(corpus.domains, {}, experts).to(device)
    )
    objective.listen_to_stock_routers()
    load = torch.zeros(stored.model.num_hidden_layers, experts, device=device)
    cut = split_step([len(chunk.tokens) for chunk in chunks], [list(range(len(chunks)))], max(seq_len, _MICRO_TOKENS))[
        0
    ]
    parts = [objective(pack([chunks[index] for index in micro], device), load, load.new_zeros(4))[1] for micro in cut]
    return TokenSums.unflatten(torch.stack(parts).sum(0).cpu(), len(corpus.domains), experts).evaluation(corpus.domains)
