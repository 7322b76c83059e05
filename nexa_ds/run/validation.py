"""What a run measures at each evaluation: loss, bits per byte, expert use and benchmarks. The ranks share the work."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nexa_ds.batching.packing import MicroBatch
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.order import validation_chunks
from nexa_ds.errors import InputError
from nexa_ds.inference.multiple_choice import Benchmark
from nexa_ds.inference.scores import TextSizes, bits_per_byte
from nexa_ds.ingest.questions import read_benchmarks
from nexa_ds.keys import key64
from nexa_ds.run.held_out import check_benchmarks, skip_trained_validation
from nexa_ds.run.startup import OpenRun
from nexa_ds.telemetry import logs

if TYPE_CHECKING:
    from nexa_ds.run.run import Run


class Validation:
    """The validation sample and the benchmarks. The first rank reads them, and sends them to the others."""

    def __init__(self, opened: OpenRun) -> None:
        self._opened, self._corpus = opened, opened.start.corpus
        with opened.watchdog.paused():
            self._chunks, self._exams, self.skipped = opened.world.team.from_first(self._read)
        self._sample = f"{key64(*(chunk.labels.tobytes() for chunk in self._chunks)):016x}"
        present = {chunk.domain for chunk in self._chunks}
        self.unvalidated = [name for index, name in enumerate(self._corpus.domains) if index not in present]

    def measure(self, run: "Run") -> dict[str, Any]:
        """The fields of a line in evals.jsonl."""
        domains = self._corpus.domains
        text = np.zeros((len(domains) + 1, 2))  # each domain's nats and bytes; the last row is for padding

        def count(batch: MicroBatch, losses: torch.Tensor) -> None:
            own = self._sizes.nats_and_bytes(*(part.cpu().numpy() for part in (batch.tokens, batch.labels, losses)))
            np.add.at(text, batch.domains.cpu().numpy(), own.T)

        with run.engine.objective.showing_losses_to(count):
            sums = run.engine.evaluate(run.packed(run.shaper.micro_batches(self._chunks), training=False))
        total = self._opened.world.team.sum(torch.from_numpy(text[:-1])).numpy()
        evaluation = sums.evaluation(domains) | bits_per_byte(total, domains)
        evaluation["sample"] = self._sample
        for exam in self._exams:
            evaluation.setdefault("benchmarks", {})[exam.name] = exam.grade(log_likelihoods(run, exam.chunks))
        return evaluation

    @cached_property
    def _sizes(self) -> TextSizes:
        return TextSizes(self._corpus.tokenizer)

    def _read(self) -> tuple[list[Chunk], list[Benchmark], int]:
        start, recorder, corpus = self._opened.start, self._opened.recorder, self._corpus
        nexa = start.config.nexa
        try:
            benchmarks = read_benchmarks(nexa.eval.benchmarks, recorder.say)
            check_benchmarks(self._opened.out, nexa.eval.benchmarks)
            exams = [Benchmark(name, own, corpus.tokenizer, nexa.batch.seq_len) for name, own in benchmarks.items()]
        except InputError as error:
            raise InputError(f"{error} To train without benchmarks, pass --set 'nexa.eval.benchmarks=[]'.") from None
        last, _ = next(logs.rows_backwards(self._opened.out / "evals.jsonl"), ({}, 0))
        for exam in exams:
            if last.get("benchmarks", {}).get(exam.name, {}).get("fingerprint", exam.fingerprint) != exam.fingerprint:
                recorder.event(
                    "data", f"Warning: {exam.name} has changed, so its scores do not compare with earlier ones."
                )
            exam.warn(lambda message: recorder.event("data", message))
        keys = [start.reading.histories[name].groups[0].key for name in corpus.domains]
        skipped, total = skip_trained_validation(self._opened.out, corpus)
        if skipped:
            message = f"{skipped:,} of the {total:,} validation documents share text with what this run or its parent "
            recorder.event("data", message + "trains on, so evaluations leave them out.")
        split = corpus.split("validation", nexa.batch.seq_len)
        if (tokens := nexa.eval.sample_tokens(sum(map(bool, split.slots)))) < min(
            nexa.eval.tokens_per_domain, max(split.tokens)
        ):
            recorder.say(f"Evaluations read {tokens:,} tokens of each domain, to stay within nexa.eval.max_tokens.")
        return validation_chunks(split, tokens, keys), exams, skipped


def log_likelihoods(run: "Run", chunks: Sequence[Chunk]) -> list[float]:
    """Return the log-likelihood of each chunk's labels. The ranks share the work, and all get the result."""
    team, parts = run.opened.world.team, run.start.config.nexa.sequence_parallel
    micro_batches = run.shaper.micro_batches(chunks)
    index, totals = {id(chunk): at for at, chunk in enumerate(chunks)}, torch.zeros(len(chunks) + 1).double()
    for own, batch in zip(micro_batches, run.packed(micro_batches, training=False), strict=True):
        # Padding chunks follow the real ones, and count towards the last total.
        owners = [index[id(chunk)] for chunk in own] + [len(chunks)] * (len(batch.lengths) - len(own))
        by_token = torch.tensor(owners).repeat_interleave(torch.tensor(batch.lengths)).view(parts, -1)
        totals.index_add_(0, by_token[team.rank % parts], run.engine.token_losses(batch).cpu().double())
    return (-team.sum(totals[:-1])).tolist()
