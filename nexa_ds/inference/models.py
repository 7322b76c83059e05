"""A model under evaluation. Runs and tested families are read as in training, and any other by stock `transformers`."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from nexa_ds.batching.packing import pack
from nexa_ds.checkpoint.store import is_export
from nexa_ds.cluster.devices import usable_gpus
from nexa_ds.cluster.precision import has_fast_bf16
from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.errors import InputError
from nexa_ds.hf.hub import hub_model, hub_settings, is_hub_name
from nexa_ds.hf.settings import context_of, model_in, read_settings
from nexa_ds.hf.stored import StoredModel, open_model
from nexa_ds.inference.loading import load_on_device
from nexa_ds.model.attention import attention_named, choose_attention
from nexa_ds.model.families import is_tested
from nexa_ds.model.objective import Objective
from nexa_ds.model.routing import ownership
from nexa_ds.model.spec import routing_shape
from nexa_ds.terminal import say
from nexa_ds.tokenizer.tokenizer import load_tokenizer

_OPEN_SEQ_LEN = 4096  # the default for a model that does not say how long its training chunks were
_Tag = TypeVar("_Tag")


class EvaluatedModel:
    """`context` is the longest chunk that the model can read, and `seq_len` the default. `path` has its tokenizer.

    The weights are read by `load`, so that several models can be described while only one is in memory.
    """

    micro_tokens = 4096
    source: StoredModel | Path  # for a Generator
    _model: Any
    _objective: Any

    def __init__(self, source: Path) -> None:
        self.name, self.stored = str(source), (stored := open_model(source, say))
        self.path, self.tokenizer, self.manifest = stored.path, stored.tokenizer, stored.manifest
        self.is_nexas, self.context = stored.is_nexas, stored.model.longest_chunk
        self.seq_len = stored.seq_len if stored.is_nexas else min(self.context, _OPEN_SEQ_LEN)
        self.source, self.routing = stored, routing_shape(stored.model)

    def unload(self) -> None:
        self._model = self._objective = None
        gc.collect()  # the weights are in a cycle, and would stay beside the next model's

    def load(self, dtype: str) -> None:
        self._model = load_on_device(self.stored, dtype)
        device = self._model.device
        shape, owned = self.stored.model, ownership([], {}, self.routing[1])
        attention = choose_attention(device, self._model.dtype) if is_tested(shape) else attention_named("sdpa")
        self._objective = Objective(self._model, attention.bind if shape.packed else None, owned.to(device))
        self._objective.listen_to_stock_routers()

    def read(self, chunks: Iterable[tuple[_Tag, Chunk]]) -> Iterator[tuple[_Tag, Chunk, np.ndarray, np.ndarray]]:
        """Yield each chunk with its tag, its tokens' losses, and their experts as [layers, tokens, experts used]."""
        batch: list[tuple[_Tag, Chunk]] = []
        tokens = 0
        for tagged in chunks:
            if batch and tokens + len(tagged[1].tokens) > self.micro_tokens:
                yield from self._read_batch(batch)
                batch, tokens = [], 0
            batch.append(tagged)
            tokens += len(tagged[1].tokens)
        yield from self._read_batch(batch) if batch else ()

    def _read_batch(self, batch: list[tuple[_Tag, Chunk]]) -> Iterator[tuple[_Tag, Chunk, np.ndarray, np.ndarray]]:
        with torch.no_grad():
            results = self._forward([chunk for _, chunk in batch])
        return ((*tagged, *result) for tagged, result in zip(batch, results, strict=True))

    def _forward(self, chunks: Sequence[Chunk]) -> list[tuple[np.ndarray, np.ndarray]]:
        batch, ends = pack(chunks, self._model.device), np.cumsum([len(chunk.tokens) for chunk in chunks])
        losses, chosen = (values.cpu().numpy() for values in self._objective(batch))
        return list(zip(np.split(losses, ends), np.split(chosen, ends, 1), strict=True))[:-1]


class _StockModel(EvaluatedModel):
    """Any causal model that `transformers` has the code for. Its experts, if it has any, are not followed."""

    micro_tokens = 1024  # it computes all logits at once

    def __init__(self, source: Path) -> None:
        from transformers import AutoConfig

        self.name, self.path = str(source), hub_model(str(source), say) if is_hub_name(source) else source
        with self._explained():
            config = AutoConfig.from_pretrained(self.path, trust_remote_code=False).get_text_config()
        self.tokenizer, self.manifest, self.is_nexas = load_tokenizer(self.path), None, False
        self.source, self.context = self.path, context_of(config)
        self.seq_len, self.routing = min(self.context, _OPEN_SEQ_LEN), (0, 0)

    def load(self, dtype: str) -> None:
        from transformers import AutoModelForCausalLM

        source, device = self.name, torch.device("cuda" if usable_gpus() else "cpu")
        if dtype == "int8":
            raise InputError(
                f"--dtype int8 is for the families that Nexa has tested, and {source} is none. Use bfloat16."
            )
        is_narrow = dtype == "bfloat16" or (dtype == "auto" and has_fast_bf16(device))
        options = {"dtype": torch.bfloat16 if is_narrow else torch.float32, "output_loading_info": True}
        with self._explained():
            model, loading = AutoModelForCausalLM.from_pretrained(
                self.path, use_safetensors=True, trust_remote_code=False, **options
            )
        self._model = model.to(device).eval()
        if self._sees_ahead():
            raise InputError(
                f"{source} reads ahead, as an encoder does, so its loss means nothing. Use a causal model."
            )
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{source} lacks the weights {', '.join(missing[:3])}. Use a complete language model.")
        if self.tokenizer.size > (rows := model.get_input_embeddings().num_embeddings):
            raise InputError(f"The tokenizer of {source} has more tokens than its {rows:,} embeddings. Restore it.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, safetensors and the Hub's validators share no base class
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self.name} does not load as a causal language model: {cause:.200} "
                "Nexa runs no code that comes with a model. Choose another."
            ) from None

    @torch.no_grad()
    def _sees_ahead(self) -> bool:
        one, other = (self._logits(np.array([[5, 6, *rest]]))[0, :2] for rest in ([7, 8, 9], [17, 18, 19]))
        return bool((one - other).norm() > 0.02 * one.norm())

    def _logits(self, tokens: np.ndarray) -> Any:
        ids = torch.from_numpy(tokens).to(self._model.device)
        return self._model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.float()

    def _forward(self, chunks: Sequence[Chunk]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Chunks of similar length go together. Padding comes last, where a causal model does not see it."""
        order = sorted(range(len(chunks)), key=lambda index: -len(chunks[index].tokens))
        losses: dict[int, np.ndarray] = {}
        while order:
            width = len(chunks[order[0]].tokens)
            alike = [index for index in order if 4 * len(chunks[index].tokens) >= 3 * width]
            tokens, labels = np.zeros((len(alike), width), np.int64), np.full((len(alike), width), IGNORED)
            for row, chunk in enumerate(chunks[index] for index in alike):
                tokens[row, : len(chunk.tokens)], labels[row, : len(chunk.tokens)] = chunk.tokens, chunk.labels
            logits = self._logits(tokens).flatten(0, 1)
            own = torch.nn.functional.cross_entropy(
                logits, torch.tensor(labels.ravel()).to(logits.device), reduction="none"
            )
            losses.update(zip(alike, own.view(-1, width).cpu().numpy(), strict=True))
            order = order[len(alike) :]
        return [(losses[index][: len(chunk.tokens)], np.zeros((0, 0, 0), int)) for index, chunk in enumerate(chunks)]


def evaluated_model(source: Path) -> EvaluatedModel:
    folder = hub_settings(str(source)) if is_hub_name(source) else source if is_export(source) else None
    try:
        is_checked = not folder or is_tested(model_in(folder)) or "nexa_seq_len" in read_settings(folder)
    except InputError:
        is_checked = False
    return EvaluatedModel(source) if is_checked else _StockModel(source)
