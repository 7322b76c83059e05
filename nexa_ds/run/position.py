"""Where training stands on a corpus: at step 0, or carried over from a checkpoint to other settings or text.

What is carried is each domain's experts and its place in the text, the guard's history, and the learning rate.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.manifest import CorpusRecord, Manifest, RunRecord, TrainState, read_manifest
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config import RunConfig
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.corpus.conversations import check_conversations
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position
from nexa_ds.dispatch.schedule import learned_domains, mixtures_of, on_new_shares, shares_text
from nexa_ds.dispatch.shuffle import DomainHistory
from nexa_ds.errors import InputError
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.routing import inherited_experts
from nexa_ds.model.spec import routing_shape
from nexa_ds.optim.guard import History
from nexa_ds.optim.schedule import bridge_between
from nexa_ds.run.changes import recipe_changes

Notice = tuple[str, str]  # an event's kind and message
_KEEPS_THE_LOSS = ("nexa.steps", "nexa.schedule.", "nexa.data.phases", "nexa.optimizer.lr")


@dataclass(frozen=True)
class Start:
    """All that decides a run's next step, and what to tell the user about it."""

    record: RunRecord
    corpus: Corpus
    state: TrainState
    weights: Path | InitialWeights | RangeReader  # a checkpoint, which also has the optimizer's state, or a reader
    notices: list[Notice]
    parent: RangeReader | None = None  # the frozen weights beside added experts

    @property
    def config(self) -> RunConfig:
        return self.record.config

    def recording(self, **fields: Any) -> "Start":
        return replace(self, record=self.record.replace(**fields))


def at_step_zero(
    config: RunConfig, corpus: Corpus, run: Path, trained: Mapping[str, list[int]], known: Sequence[str] = ()
) -> Start:
    """`trained` gives the domains that the weights' experts have, and `known` any others that they have seen."""
    nexa, model, split = config.nexa, config.nexa.model, corpus.split("train", config.nexa.batch.seq_len)
    mixtures = mixtures_of(nexa, corpus.domains, split.tokens, known)
    trained = model.added.by_domain if model.added else trained
    experts = inherited_experts(corpus.domains, mixtures.base, model.num_experts, nexa.routing, trained)
    notices = [
        ("experts", f"nexa.routing.experts moves {name} from experts {trained[name]} to {own}.")
        for name, own in experts.items()
        if trained.get(name, own) != own
    ]
    used, learned = (
        [corpus.domains[index] for index in mixtures.used],
        learned_domains(nexa, corpus.domains, split.tokens, known),
    )
    if experts and (general := [name for name in learned if name not in experts and name not in known]):
        message = "Trained experts keep their domains. " if trained else ""
        message += "These domains get none of their own, and use the general experts and any others that suit them"
        notices.append(("experts", f"{message}: {', '.join(general)}. nexa.routing.experts can assign some."))
    if twice := [name for name, own in zip(corpus.domains, split.identities, strict=True) if "+" in "".join(own)]:
        notices.append(
            ("data", f"Warning: --data holds the same text twice, so it is read twice, in: {', '.join(twice)}.")
        )
    notices += [("data", notice) for notice in check_conversations(corpus.domains, split, used, nexa.batch)]
    text = CorpusRecord(
        paths=list(map(str, corpus.paths)),
        fingerprint=corpus.fingerprint,
        tokenizer_fingerprint=corpus.tokenizer_fingerprint,
        domains=corpus.domains,
        shares=list(mixtures.base),
        phases=[(first, list(shares)) for first, shares in mixtures.phases.items()],
        order=_first_order(corpus),
        run=str(run.resolve()),
    )
    layers, count = routing_shape(model)
    even_load = [[1 / count] * count] * layers
    state = TrainState((Position(),) * len(corpus.domains), even_load)
    return Start(
        RunRecord(config=config, corpus=text, experts=experts), corpus, state, InitialWeights.of(nexa), notices
    )


def at_checkpoint(
    checkpoint: Path, config: RunConfig, corpus: Corpus, run: Path, names: list[str], lowered_lr: float | None = None
) -> Start:
    """Go on with this config and corpus, which may be new. `names` are those of --data, and a rollback has a rate."""
    manifest = read_manifest(checkpoint)
    was, saved, old, nexa = manifest.corpus, manifest.progress, manifest.config.nexa, config.nexa
    start = at_step_zero(config, corpus, run, manifest.experts, [*was.domains, *was.absent])
    text, cursor, news = _carried_order(manifest, start, run)
    changes, state = recipe_changes(manifest, config, corpus), replace(saved, cursor=cursor)
    has_new_shares = (was.domains, was.mixtures.at(saved.step)) != (text.domains, text.mixtures.at(saved.step))
    if has_new_shares or was.fingerprint != corpus.fingerprint or old.batch.seq_len != nexa.batch.seq_len:
        state = replace(state, cursor=on_new_shares(cursor), health=state.health.on_new_data())
    if has_new_shares or not all(change.key.startswith(_KEEPS_THE_LOSS) for change in changes):
        state = replace(state, history=History())
    if lowered_lr or old.optimizer.lr != nexa.optimizer.lr:
        state = replace(state, lowered_lr=lowered_lr)
    state = replace(state, bridge=bridge_between(saved.in_effect(old), saved.bridge, state.in_effect(nexa), saved.step))
    record = start.record.replace(
        corpus=text.replace(names=names),
        init_from=manifest.init_from,
        branch_from=manifest.branch_from,
        lineage=manifest.lineage_so_far,
        fitted=manifest.fitted,
        questions=manifest.questions,
        parent_folder=manifest.parent_folder,
        general_text=manifest.general_text,
    )
    if changes or manifest.is_branch_point:
        kind, public = (
            "branch" if manifest.is_branch_point else "change",
            recipe_changes(manifest, config, corpus, False),
        )
        record = record.with_stage(kind, run, state.step, state.tokens, public)

    notices = [("change", f"Going on with changes: {'; '.join(map(str, changes))}")] if changes else []
    notices += start.notices
    if has_new_shares or (old.data.mixture, old.data.repeat) != (nexa.data.mixture, nexa.data.repeat):
        notices.append(("mixture", _mixture_notice(text, state.step + 1, nexa.steps)))
    if old.data.phases and not nexa.data.phases:
        notices.append(("mixture", "The earlier phases no longer apply, so this mixture holds to the end."))
    if state.bridge != saved.bridge:
        notices += _rate_notices(state, nexa)
    if nexa.schedule.decay_steps and old.schedule.decay_fraction != nexa.schedule.decay_fraction:
        message = "nexa.schedule.decay_fraction has no effect while nexa.schedule.decay_steps is set. Set that to null."
        notices.append(("schedule", message))
    if old.routing.general_experts != nexa.routing.general_experts and manifest.experts:
        notices.append(("experts", "nexa.routing.general_experts moves no trained expert. nexa.routing.experts does."))
    return Start(record, corpus, state, checkpoint, notices + [("data", message) for message in news])


def _first_order(corpus: Corpus) -> dict[str, DomainHistory]:
    shards = corpus.split("train", 1).identities
    return {name: DomainHistory.start(index, shards[index]) for index, name in enumerate(corpus.domains)}


def _saved_order(was: CorpusRecord, corpus: Corpus, run: Path) -> dict[str, DomainHistory]:
    """Where a record lists no order, it follows from its corpus, if that is still there."""
    if not was.order:
        with suppress(InputError):
            own = corpus if corpus.fingerprint == was.fingerprint else Corpus(was.locate(run))
            if own.fingerprint == was.fingerprint:
                return _first_order(own)
    return dict(was.order)


def _carried_order(manifest: Manifest, start: Start, run: Path) -> tuple[CorpusRecord, tuple[Position, ...], list[str]]:
    """Find each domain's place by its name and text. Returns the order, the cursor and what to tell the user."""
    was, old, corpus, nexa = manifest.corpus, manifest.config.nexa, start.corpus, start.config.nexa
    histories, news = _saved_order(was, corpus, run), []
    saved = dict(zip(was.domains, manifest.progress.cursor, strict=True)) | was.absent
    places = {name: place for name, place in saved.items() if name in histories}
    if (seq_len := old.batch.seq_len) != nexa.batch.seq_len:
        places = {name: Position(place.slot * seq_len // nexa.batch.seq_len) for name, place in places.items()}
        histories = {name: history.rescaled(seq_len, nexa.batch.seq_len) for name, history in histories.items()}
    if (seq_len, old.seed) != (nexa.batch.seq_len, nexa.seed):
        news.append("A new seq_len or seed shuffles the text anew, so some may come again before the epoch ends.")
    new: list[str] = []
    grown: list[str] = []
    replaced: list[str] = []
    for name, shards in zip(corpus.domains, corpus.split("train", 1).identities, strict=True):
        place = places.setdefault(name, Position())
        had = {shard for group in histories[name].groups for shard in group.shards} if name in histories else set()
        if shards.keys() - had:
            (grown if had & shards.keys() else replaced if name in saved else new).append(name)
        history = histories.get(name) or DomainHistory.start(name, shards)
        histories[name] = history.with_shards(shards, place.slot + bool(place.offset))
    gone = [name for name in was.domains if name not in corpus.domains]
    for names, text in (
        (new, "New domains: {}."),
        (grown, "New text joins what is still unread of: {}. Documents that both corpora hold are read twice."),
        (gone, "No longer in the corpus, with their place and experts kept: {}."),
        (
            replaced,
            "These domains hold other text than before, and are read from the start, so what the run has seen "
            "comes again: {}. To keep their place, give --data the earlier corpus and the new text as a second one.",
        ),
    ):
        if names:
            news.append(text.format(", ".join(names)))
    cursor = tuple(places.pop(name) for name in corpus.domains)
    return start.record.corpus.replace(order=histories, absent=places), cursor, news


def _mixture_notice(text: CorpusRecord, step: int, steps: int) -> str:
    mixtures = text.mixtures
    coming = [first for first in mixtures.phases if step < first <= steps]
    notice = f"The mixture is now {shares_text(text.domains, mixtures.at(step))}."
    if mixtures.phase_at(step) or coming:
        when = "now" if mixtures.phase_at(step) else f"from step {coming[0]}"
        notice += f" Warning: a phase takes the place of nexa.data.mixture {when}. 'nexa.data.phases=[]' removes them."
    return notice


def _rate_notices(state: TrainState, nexa: Nexa) -> list[Notice]:
    if not state.bridge or state.step >= nexa.steps:
        return []
    rate, steps = state.bridge.rate, range(state.step + 1, nexa.steps + 1)
    goal = max(state.rate(nexa, step) for step in steps[:: 1 + len(steps) // 1000])
    if goal <= 1.1 * rate:
        return []
    return [("schedule", f"The learning rate warms up again, from {rate:.3g} to {goal:.3g}.")]
