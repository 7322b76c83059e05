"""Follow a text through a model's routers: which experts take each token, in each layer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nexa_ds.corpus.chunks import make_chunk
from nexa_ds.errors import InputError
from nexa_ds.hf.stored import experts_of
from nexa_ds.inference.models import EvaluatedModel
from nexa_ds.tokenizer.tokenizer import check_prompt

_GENERAL = "general"


@dataclass(frozen=True)
class _Trace:
    """`tokens` are pieces of the prompt. Where several tokens spell one character, the first has it."""

    prompt: str
    tokens: list[str]
    experts: list[list[list[int]]]  # [layer][token], the router's first choice first


@dataclass(frozen=True)
class RoutingTrace:
    """A model's experts, and where some texts went."""

    model: str
    domains: list[list[str]]  # of each expert
    traces: list[_Trace]

    def owner(self, expert: int) -> str:
        if not any(self.domains):
            return f"expert {expert}"
        return ", ".join(self.domains[expert]) or _GENERAL

    def shares(self, layers: Sequence[list[list[int]]]) -> dict[str, float]:
        """The share of these layers' choices that went to each domain's experts, largest first."""
        counts = Counter(self.owner(expert) for layer in layers for token in layer for expert in token)
        return {owner: count / counts.total() for owner, count in counts.most_common()}


def trace_routing(source: Path, prompts: Sequence[str], dtype: str) -> RoutingTrace:
    for prompt in prompts:
        check_prompt(prompt)
        if not prompt.strip():
            raise InputError("A --prompt is empty. Give it some text.")
    model = EvaluatedModel(source)
    model.load(dtype)
    if (count := model.routing[1]) == 1:
        raise InputError(f"{source} is a dense model, without experts. `nexa pretrain --init-from` makes some of it.")
    assigned, start, traces = experts_of(model.stored), model.tokenizer.start_ids, []
    for prompt in prompts:
        encoding = model.tokenizer.backend.encode(prompt, add_special_tokens=False)
        if len(ids := np.array(start + encoding.ids)) > model.context:
            raise InputError(f"The prompt has {len(ids):,} tokens, and the model reads {model.context:,}. Shorten it.")
        ((*_, chosen),) = model.read([(0, make_chunk(0, ids, np.zeros(len(ids), np.uint8), len(ids)))])
        ends = np.maximum.accumulate([end for _, end in encoding.offsets[:-1]] + [len(prompt)]).tolist()
        pieces = [prompt[first:last] for first, last in zip([0, *ends], ends, strict=False)]
        traces.append(_Trace(prompt, pieces, chosen[:, len(start) :].tolist()))
    domains = [[name for name, own in assigned.items() if expert in own] for expert in range(count)]
    return RoutingTrace(str(source), domains, traces)
