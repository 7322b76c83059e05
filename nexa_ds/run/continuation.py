"""Carry what a run has learned over a resume, a branch or a change: its experts' domains and its place in the text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.lineage import has_begun, lineage_in, saved_corpus
from nexa_ds.checkpoint.restore import recipe_changes
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.corpus.conversations import check_conversations
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position
from nexa_ds.dispatch.schedule import Mixtures, mixtures_of, on_new_shares, shares_text
from nexa_ds.dispatch.shuffle import DomainHistory
from nexa_ds.errors import InputError
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.routing import inherited_experts
from nexa_ds.optim.guard import History
from nexa_ds.optim.schedule import bridge_between
from nexa_ds.run.progress import Progress
from nexa_ds.run.starting_point import Reading, StartingPoint

Notice = tuple[str, str]  # an event's kind and message
_KEEPS_THE_LOSS = ("nexa.steps", "nexa.schedule.", "nexa.data.phases", "nexa.optimizer.lr")


def fresh_start(
    config: RunConfig, corpus: Corpus, trained: Mapping[str, list[int]], known: Sequence[str] = ()
) -> tuple[StartingPoint, list[Notice]]:
    """Step 0 on `corpus`. `trained` gives the domains that the weights' experts have, and `known` any others seen."""
    nexa, model, split = config.nexa, config.nexa.model, corpus.split("train", config.nexa.batch.seq_len)
    mixtures = mixtures_of(nexa, corpus.domains, split.tokens, known)
    experts = inherited_experts(corpus.domains, mixtures.base, model.num_experts, nexa.routing, trained)
    progress = Progress.start(len(corpus.domains), model.num_hidden_layers, model.num_experts)
    sources, reading = {"weight": InitialWeights.of(nexa)}, Reading(mixtures.phases, _first_histories(corpus), {})
    start = StartingPoint(config, corpus, list(mixtures.base), experts, progress, sources, [], reading)
    notices = [
        ("experts", f"nexa.routing.experts moves {name} from experts {trained[name]} to {own}.")
        for name, own in experts.items()
        if trained.get(name, own) != own
    ]
    used = [
        name
        for name, *shares in zip(corpus.domains, mixtures.base, *mixtures.phases.values(), strict=True)
        if any(shares)
    ]
    if experts and (general := [name for name in used if name not in experts and name not in known]):
        kept = "Trained experts keep their domains. " * bool(trained)
        message = (
            f"{kept}These domains get none of their own, and use the general experts and any others that suit them"
        )
        notices.append(("experts", f"{message}: {', '.join(general)}. nexa.routing.experts can assign some."))
    if twice := [
        name for name, own in zip(corpus.domains, split.identities, strict=True) if any("+" in one for one in own)
    ]:
        notices.append(
            ("data", f"Warning: --data holds the same text twice, so it is read twice, in: {', '.join(twice)}.")
        )
    notices += [("data", notice) for notice in check_conversations(corpus.domains, split, used, nexa.batch)]
    return start, notices


def continued_start(
    manifest: dict[str, Any],
    config: RunConfig,
    corpus: Corpus,
    run: Path,
    lowered_lr: float | None = None,
) -> tuple[StartingPoint, list[Notice]]:
    """Go on from a checkpoint with `config` and `corpus`, which may be others. A rollback sets `lowered_lr`.

    The caller opens the `sources`.
    """
    was, saved, old = (
        manifest["corpus"],
        Progress.from_json(manifest["progress"]),
        parse_config(manifest["config"]).nexa,
    )
    start, notices = fresh_start(config, corpus, manifest["experts"], [*was["domains"], *was.get("absent", ())])
    nexa, mixtures = config.nexa, start.mixtures
    reading, cursor, news = _carried_reading(manifest, start, run)
    old_shares = Mixtures(was["shares"], dict(was.get("phases", ()))).at(saved.step)
    has_new_shares = (was["domains"], list(old_shares)) != (corpus.domains, list(mixtures.at(saved.step)))
    has_new_text = was["fingerprint"] != corpus.fingerprint or old.batch.seq_len != nexa.batch.seq_len
    progress = replace(saved, cursor=on_new_shares(cursor) if has_new_shares or has_new_text else cursor)
    changes = recipe_changes(manifest, config, corpus.fingerprint, corpus.paths)
    if has_new_shares or has_new_text:
        progress = replace(progress, health=progress.health.on_new_data())
    if has_new_shares or not all(change.startswith(_KEEPS_THE_LOSS) for change in changes):
        progress = replace(progress, history=History())
    progress = replace(
        progress, lowered_lr=lowered_lr or (saved.lowered_lr if old.optimizer.lr == nexa.optimizer.lr else None)
    )
    bridge = bridge_between(saved.in_effect(old), saved.bridge, progress.in_effect(nexa), saved.step)
    start = replace(
        start,
        progress=replace(progress, bridge=bridge),
        sources={},
        init_from=manifest["init_from"],
        reading=reading,
        branch_from=manifest.get("branch_from"),
        data_names=was.get("names", []),
        lineage=lineage_in(manifest, run),
        fitted=manifest.get("fitted", {}),
    )
    if changes:
        notices.insert(0, ("change", f"Going on with changes: {'; '.join(changes)}"))
    if has_new_shares or (old.data.mixture, old.data.repeat) != (nexa.data.mixture, nexa.data.repeat):
        notices.append(("mixture", _mixture_notice(start)))
    if old.data.phases and not nexa.data.phases:
        notices.append(("mixture", "The earlier phases no longer apply, so this mixture holds to the end."))
    if bridge != saved.bridge:
        notices += _rate_notices(start.progress, nexa)
    if nexa.schedule.decay_steps and old.schedule.decay_fraction != nexa.schedule.decay_fraction:
        message = "nexa.schedule.decay_fraction has no effect while nexa.schedule.decay_steps is set. Set that to null."
        notices.append(("schedule", message))
    if old.routing.general_experts != nexa.routing.general_experts and manifest["experts"]:
        notices.append(("experts", "nexa.routing.general_experts moves no trained expert. nexa.routing.experts does."))
    return start, notices + [("data", message) for message in news]


def with_its_stage(start: StartingPoint, manifest: dict[str, Any], run: Path) -> StartingPoint:
    """Add a stage to the lineage of a run that branches or changes at `manifest`."""
    changes = recipe_changes(manifest, start.config, start.corpus.fingerprint)
    if not changes and not manifest.get("is_branch_point"):
        return start
    kind, progress = "branch" if manifest.get("is_branch_point") else "change", start.progress
    stage = has_begun(kind, run, start.description(), progress.step, progress.tokens, changes)
    return replace(start, lineage=[*start.lineage, stage])


def _first_histories(corpus: Corpus) -> dict[str, DomainHistory]:
    shards = corpus.split("train", 1).identities
    return {name: DomainHistory.start(index, shards[index]) for index, name in enumerate(corpus.domains)}


def _saved_histories(described: dict[str, Any], corpus: Corpus, run: Path) -> dict[str, DomainHistory]:
    """Each domain's history. Where a manifest has none, it follows from its corpus, if that is still there."""
    if "order" in described:
        return {name: DomainHistory.from_json(saved) for name, saved in described["order"].items()}
    with suppress(InputError):
        own = corpus if corpus.fingerprint == described["fingerprint"] else Corpus(saved_corpus(described, run))
        if own.fingerprint == described["fingerprint"]:
            return _first_histories(own)
    return {}


def _carried_reading(
    manifest: dict[str, Any], start: StartingPoint, run: Path
) -> tuple[Reading, tuple[Position, ...], list[str]]:
    """Find each domain's place by its name and text. Returns the order, the cursor and what to tell the user."""
    was, corpus, nexa = manifest["corpus"], start.corpus, start.config.nexa
    histories, news = _saved_histories(was, corpus, run), []
    saved = dict(zip(was["domains"], manifest["progress"]["cursor"], strict=True)) | was.get("absent", {})
    places = {name: Position(*place) for name, place in saved.items() if name in histories}
    old = manifest["config"]["nexa"]
    if (seq_len := old["batch"]["seq_len"]) != nexa.batch.seq_len:
        places = {name: Position(place.slot * seq_len // nexa.batch.seq_len) for name, place in places.items()}
        histories = {name: history.rescaled(seq_len, nexa.batch.seq_len) for name, history in histories.items()}
    if (seq_len, old["seed"]) != (nexa.batch.seq_len, nexa.seed):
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
    gone = [name for name in was["domains"] if name not in corpus.domains]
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
        news += [text.format(", ".join(names))] * bool(names)
    cursor = tuple(places.pop(name) for name in corpus.domains)
    return Reading(start.reading.phases, histories, places), cursor, news


def _mixture_notice(start: StartingPoint) -> str:
    step, mixtures = start.progress.step + 1, start.mixtures
    coming = [first for first in mixtures.phases if step < first <= start.config.nexa.steps]
    notice = f"The mixture is now {shares_text(start.corpus.domains, mixtures.at(step))}."
    if mixtures.phase_at(step) or coming:
        when = "now" if mixtures.phase_at(step) else f"from step {coming[0]}"
        notice += f" Warning: a phase takes the place of nexa.data.mixture {when}. 'nexa.data.phases=[]' removes them."
    return notice


def _rate_notices(progress: Progress, nexa: Nexa) -> list[Notice]:
    if not progress.bridge or progress.step >= nexa.steps:
        return []
    rate, steps = progress.bridge.rate, range(progress.step + 1, nexa.steps + 1)
    goal = max(progress.rate(nexa, step) for step in steps[:: 1 + len(steps) // 1000])
    if goal <= 1.1 * rate:
        return []
    return [("schedule", f"The learning rate warms up again, from {rate:.3g} to {goal:.3g}.")]
