"""`nexa plan`: gather a run's layout, memory, time, disk space and epochs."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.hub import _is_hub_name
from nexa_ds.config import RunConfig
from nexa_ds.corpus.locate import _check_tokenizer, _passing_notice, locate_corpus
from nexa_ds.corpus.prepare import Options
from nexa_ds.corpus.store import Corpus
from nexa_ds.corpus.tokenizer import load_tokenizer
from nexa_ds.dispatch.mixture import _mixtures
from nexa_ds.errors import InputError
from nexa_ds.model.sizes import _pays_to_compile
from nexa_ds.planning.cost import _checkpoint_bytes, _checkpoints_at_most, _Measured, _Pace, _seconds
from nexa_ds.planning.epochs import _epochs, _repetition_warning, _suggestion, _tokens_by_step
from nexa_ds.planning.fitting import fitted
from nexa_ds.planning.hardware import _Gpu
from nexa_ds.planning.layout import _FULL_SPEED_TOKENS
from nexa_ds.scratch import scratch_folder
from nexa_ds.step_names import split_step


def _data_report(
    config: RunConfig, name: str, data: Sequence[str], source: Path | None, open_keys: Collection[str]
) -> tuple[RunConfig, dict[str, Any]]:
    """Count the text, and return the config as fitted to it. Raw files are prepared in a temporary folder."""
    nexa = config.nexa
    tokenizer = str(source if _is_hub_name(source) else split_step(source)[0].resolve()) if source else None
    with scratch_folder() as scratch:
        options = Options(tokenizer=tokenizer, vocab_size=nexa.data.vocab_size, benchmarks=tuple(nexa.eval.benchmarks))
        corpus = Corpus(locate_corpus(data, scratch, options, _passing_notice))
        if tokenizer:
            _check_tokenizer(corpus.paths, load_tokenizer(tokenizer), source)
        vocab_size, sizes = nexa.model.vocab_size or corpus.tokenizer.size, corpus.split("train", 1).tokens
        config = fitted(config, open_keys, corpus, bool(source))
    nexa = config.nexa
    epochs = _epochs(nexa, _mixtures(nexa, corpus.domains, sizes), corpus.domains, sizes)
    report = {
        "corpus_tokens": sum(sizes),
        "epochs": epochs.overall,
        "epochs_by_domain": epochs.by_domain,
        "suggestion": _suggestion(nexa, epochs, name, bool(source), vocab_size)._asdict(),
        "warnings": list(filter(None, [_repetition_warning(epochs, nexa.data.repeat)])),
    }
    return config.updated({"nexa.model.vocab_size": vocab_size}), report


def _cost_report(
    config: RunConfig, ranks: int, speed: _Measured | tuple[_Gpu, float] | None, domains: int
) -> dict[str, Any]:
    """`speed` is a measured run, or a GPU and the MFU to assume. Without either, the time is unknown."""
    seconds, mfu, basis = None, None, "To learn a CPU's speed, train with --stop-after 20, and pass --from-run RUN."
    if isinstance(speed, _Measured):
        seconds, mfu, basis = _seconds(config, speed.pace, ranks), speed.mfu, _basis(config, ranks, speed)
    elif speed:
        gpu, mfu = speed
        if not 0.0001 <= mfu <= 1:
            raise InputError(f"--mfu is {mfu:g}. Give a fraction from 0.0001 to 1, such as 0.3.")
        seconds = _seconds(config, _Pace(mfu * gpu.flops), ranks, domains)
        basis = (
            f"This assumes {mfu:.0%} MFU of the {gpu.name}'s {gpu.flops / 1e12:,.0f} TFLOP/s, which is a guess: small "
            "models and batches reach less. To measure it, train with --stop-after 20, and pass --from-run RUN."
        )
        if (share := config.nexa.batch.tokens // ranks) < _FULL_SPEED_TOKENS:
            basis += f" Warning: a GPU gets only {share:,} tokens a step, so expect far less than that MFU."
    each, count = _checkpoint_bytes(config), _checkpoints_at_most(config, seconds or 0)
    return {
        "steps": config.nexa.steps,
        "tokens": round(_tokens_by_step(config.nexa.batch, config.nexa.steps)),
        "hours": seconds and seconds / 3600,
        "gpu_hours": seconds and seconds / 3600 * ranks,
        "mfu": mfu,
        "basis": basis,
        "checkpoint_bytes": each,
        "checkpoint_space_bytes": each * count,
    }


def _basis(config: RunConfig, ranks: int, measured: _Measured) -> str:
    """Say what was measured, and where the planned run differs in a way that changes its speed."""
    old, new = measured.config.nexa, config.nexa
    text = f"This is the pace of {measured.steps:,} steps on {measured.ranks} rank(s), at {measured.mfu:.0%} MFU"
    text += ", in that run's layout, with one start-up and every evaluation."
    others = {
        "number of ranks": ranks != measured.ranks,
        "model": old.model.model_dump(exclude={"vocab_size"}) != new.model.model_dump(exclude={"vocab_size"}),
        "batch": (old.batch.tokens, old.batch.seq_len) != (new.batch.tokens, new.batch.seq_len),
    }
    if changed := " and ".join(name for name in others if others[name]):
        text += f" It assumes the same MFU with another {changed}."
    if new.compile is not False and not measured.compiled and _pays_to_compile(new) and not _pays_to_compile(old):
        text += " The longer run will compile, and so be faster. To measure that, use --stop-after 20, not --steps 20."
    return text
