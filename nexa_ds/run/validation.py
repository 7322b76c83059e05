"""What a run measures at each evaluation: loss, bits per byte, expert use and benchmarks. The ranks share the work."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nexa_ds.batching.packing import NO_DOMAIN, MicroBatch
from nexa_ds.checkpoint.trained_text import FOLDER, skip_trained_validation
from nexa_ds.corpus.chunks import IGNORED, Chunk, make_chunk
from nexa_ds.dispatch.order import validation_chunks
from nexa_ds.errors import InputError
from nexa_ds.inference.multiple_choice import Benchmark
from nexa_ds.inference.scores import Scores
from nexa_ds.ingest.conversations import from_messages
from nexa_ds.ingest.documents import formatted
from nexa_ds.ingest.questions import check_unseen, read_benchmarks
from nexa_ds.keys import key64
from nexa_ds.model.spec import routing_shape
from nexa_ds.run.job import Job
from nexa_ds.telemetry import logs
from nexa_ds.tokenizer.encoding import Encoder

# From chunks to this rank's micro-batches of them: each one's chunks, its tensors, and the engine's evaluation.
Forward = Callable[[Sequence[Chunk]], Iterator[tuple[Sequence[Chunk], MicroBatch, Tensor, Tensor]]]


class Validation:
    """The validation sample and the benchmarks. The first rank reads them, and sends them to the others."""

    def __init__(self, job: Job, forward: Forward) -> None:
        self._job, self._corpus, self._forward = job, job.start.corpus, forward
        with job.watchdog.paused():
            self._chunks, self._exams, self.skipped = job.world.team.from_first(self._read)
        self._sample = f"{key64(*(chunk.labels.tobytes() for chunk in self._chunks)):016x}"
        present = {chunk.domain for chunk in self._chunks}
        self._questions = self._encoded(job.start.record.questions)
        absent = [name for index, name in enumerate(self._corpus.domains) if index not in present]
        self.unvalidated = [] if self._questions else absent
        self._scores = Scores(self._corpus.tokenizer, self._corpus.domains, routing_shape(job.start.config.nexa.model))

    def measure(self) -> dict[str, Any]:
        """The fields of a line in evals.jsonl."""
        scores = self._scores
        scores.sums[:] = scores.choices[:] = 0
        for _, batch, losses, chosen in self._forward(self._chunks):
            tokens, labels, domains = (values.cpu().numpy() for values in (batch.tokens, batch.labels, batch.domains))
            for domain in np.unique(domains[domains != NO_DOMAIN]):
                own = domains == domain
                scores.add(domain, tokens[own], labels[own], losses.numpy()[own], chosen.numpy()[:, own])
        for values in (scores.sums, scores.choices):
            self._job.world.team.sum(torch.from_numpy(values))
        evaluation = scores.result()
        evaluation["sample"] = self._sample
        if texts := self._job.start.record.general_text:
            length = self._job.start.config.nexa.batch.seq_len
            chunks = [make_chunk(0, own, np.zeros(len(own), np.uint8), len(own)) for own in np.array(texts)[:, :length]]
            evaluation["general_loss"] = -sum(self._log_likelihoods(chunks)) / sum(
                len(one.tokens) - 1 for one in chunks
            )
        if self._questions:
            likelihoods = torch.tensor(self._log_likelihoods(self._questions))
            evaluation["recall_loss"] = math.log(len(likelihoods)) - float(likelihoods.logsumexp(0))
            evaluation["recall"] = math.exp(-evaluation["recall_loss"])
        for exam in self._exams:
            evaluation.setdefault("benchmarks", {})[exam.name] = exam.grade(self._log_likelihoods(exam.chunks))
        return evaluation

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """Return each completion's log-likelihood after its prompt, on every rank."""
        tokenizer, nexa, team = self._corpus.tokenizer, self._job.start.config.nexa, self._job.world.team
        chunks = []
        for pair in pairs:
            if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
                raise InputError(
                    f"score takes a list of (prompt, completion) pairs of text, and got {pair!r:.80} in it."
                )
            prompt, whole = tokenizer.prompt_ids(pair[0]), tokenizer.prompt_ids(pair[0] + pair[1])
            # Encoded alone, a completion can gain a space that the text does not have.
            tokens = np.array(
                whole if pair[0] and whole[: len(prompt)] == prompt else prompt + tokenizer.encode(pair[1]), np.int32
            )
            if len(tokens) > nexa.batch.seq_len:
                raise InputError(
                    f"The pair that begins {pair[0][:40]!r} has {len(tokens):,} tokens, and nexa.batch.seq_len is "
                    f"{nexa.batch.seq_len:,}. Shorten it."
                )
            labels = np.full_like(tokens, IGNORED)
            labels[len(prompt) - 1 : -1] = tokens[len(prompt) :]
            chunks.append(Chunk(0, tokens, labels, np.zeros(len(tokens), np.uint8)))
        if len(set(team.gather(key64([chunk.labels.tolist() + chunk.tokens.tolist() for chunk in chunks])))) > 1:
            raise InputError("The ranks gave score different pairs. Give each the same list, in the same order.")
        return self._log_likelihoods(chunks) if chunks else []

    def _encoded(self, questions: Sequence[tuple[str, str]]) -> list[Chunk]:
        """Each question with its right reply, as a conversation in the corpus would be."""
        if not questions:
            return []
        tokenizer, length, documents = self._corpus.tokenizer, self._job.start.config.nexa.batch.seq_len, []
        for question, reply in questions:
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            documents += formatted(from_messages(messages, ""), tokenizer.chat_template)
        encoded = Encoder(tokenizer).encode(documents)
        return [make_chunk(0, tokens, marks, len(tokens)) for tokens, marks in encoded if len(tokens) <= length]

    def _log_likelihoods(self, chunks: Sequence[Chunk]) -> list[float]:
        team, parts = self._job.world.team, self._job.start.config.nexa.sequence_parallel
        index, totals = {id(chunk): at for at, chunk in enumerate(chunks)}, torch.zeros(len(chunks) + 1).double()
        for own, batch, losses, _ in self._forward(chunks):
            # Padding chunks follow the real ones, and count towards the last total.
            owners = [index[id(chunk)] for chunk in own] + [len(chunks)] * (len(batch.lengths) - len(own))
            by_token = torch.tensor(owners).repeat_interleave(torch.tensor(batch.lengths)).view(parts, -1)
            totals.index_add_(0, by_token[team.rank % parts], losses.double())
        return (-team.sum(totals[:-1])).tolist()

    def _read(self) -> tuple[list[Chunk], list[Benchmark], int]:
        start, recorder, corpus = self._job.start, self._job.recorder, self._corpus
        nexa = start.config.nexa
        try:
            benchmarks, free = read_benchmarks(nexa.eval.benchmarks, recorder.say)
            if free:
                raise InputError(f"The benchmark {min(free)} has no choices, and only `nexa eval` scores free answers.")
            check_unseen(nexa.eval.benchmarks, sorted((self._job.out / FOLDER).glob("*.grams")), "This run")
            exams = [Benchmark(name, own, corpus.tokenizer, nexa.batch.seq_len) for name, own in benchmarks.items()]
        except InputError as error:
            raise InputError(f"{error} To train without benchmarks, pass --set 'nexa.eval.benchmarks=[]'.") from None
        last, _ = next(logs.rows_backwards(self._job.out / "evals.jsonl"), ({}, 0))
        for exam in exams:
            if last.get("benchmarks", {}).get(exam.name, {}).get("fingerprint", exam.fingerprint) != exam.fingerprint:
                recorder.event(
                    "data", f"Warning: {exam.name} has changed, so its scores do not compare with earlier ones."
                )
            exam.warn(lambda message: recorder.event("data", message))
        keys = [start.record.corpus.order[name].groups[0].key for name in corpus.domains]
        skipped, total = skip_trained_validation(self._job.out, corpus)
        if skipped:
            message = f"{skipped:,} of the {total:,} validation documents share text with what this run or its parent "
            recorder.event("data", message + "trains on, so evaluations leave them out.")
        split = corpus.split("validation", nexa.batch.seq_len)
        if (tokens := nexa.eval.sample_tokens(sum(map(bool, split.slots)))) < min(
            nexa.eval.tokens_per_domain, max(split.tokens)
        ):
            recorder.say(f"Evaluations read {tokens:,} tokens of each domain, to stay within nexa.eval.max_tokens.")
        return list(validation_chunks(split, tokens, keys)), exams, skipped
