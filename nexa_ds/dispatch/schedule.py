"""What each step takes: its mixture of domains, its batch size and its sequence length. All follow from the recipe."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nexa_ds.config.nexa_section import UNLABELLED, Batch, Nexa, Ramp
from nexa_ds.dispatch.order import Position, mixture_shares
from nexa_ds.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Mixtures:
    """Each domain's share of the tokens: `base` at first, then each phase's from its first step on."""

    base: Sequence[float]
    phases: Mapping[int, Sequence[float]]

    @property
    def used(self) -> list[int]:
        """The domains that have a share at some step."""
        return [index for index, shares in enumerate(zip(self.base, *self.phases.values(), strict=True)) if any(shares)]

    def phase_at(self, step: int) -> int:
        """How many phases have begun by `step`."""
        return sum(first <= step for first in self.phases)

    def at(self, step: int) -> Sequence[float]:
        return self.phases.get(max((first for first in self.phases if first <= step), default=0), self.base)

    def changes_at(self, step: int) -> bool:
        return step in self.phases and list(self.at(step - 1)) != list(self.at(step))


def mixtures_of(nexa: Nexa, domains: Sequence[str], tokens: Sequence[int], known: Collection[str] = ()) -> Mixtures:
    """Resolve the config's weights. Those of `known` domains, which the run once had, may outlive their corpus."""

    repeat, general = nexa.data.repeat, nexa.data.general_share
    has_general = UNLABELLED in domains and len(domains) > 1
    if general and not has_general:
        raise InputError(
            f"nexa.data.general_share needs general text, as the domain {UNLABELLED} beside others. Give --data a "
            f"study or {UNLABELLED}=PATH, or set it to 0."
        )
    if nexa.model.added and has_general and (general or nexa.model.added.routed):
        repeat = repeat | {UNLABELLED: 0}  # it is general text, which no expert learns

    def shares(mixture: Mapping[str, float]) -> list[float]:
        own = {name: weight for name, weight in mixture.items() if name in domains or name not in known}
        plain = mixture_shares(domains, tokens, own or dict.fromkeys(domains if mixture else (), 1.0))
        if not repeat:
            return plain
        weights = {name: share * repeat.get(name, 1) for name, share in zip(domains, plain, strict=True)}
        learned = zip(domains, mixture_shares(domains, tokens, weights), strict=True)
        return [general if general and name == UNLABELLED else share * (1 - general) for name, share in learned]

    for name in nexa.data.repeat:
        if name not in domains and name not in known:
            raise InputError(f"nexa.data.repeat.{name} is not a domain of the corpus. {did_you_mean(name, domains)}")
    phases = {}
    for index, phase in enumerate(nexa.data.phases):
        try:
            phases[phase.first_step(nexa.steps)] = shares(phase.mixture)
        except InputError as error:
            raise InputError(str(error).replace("nexa.data.", f"nexa.data.phases.{index}.")) from None
    return Mixtures(shares(nexa.data.mixture), dict(sorted(phases.items())))


def learned_domains(
    nexa: Nexa, domains: Sequence[str], tokens: Sequence[int], known: Collection[str] = ()
) -> list[str]:
    """Those that a run reads at some step, without any general text that only holds it to its parent."""
    used = (domains[index] for index in mixtures_of(nexa, domains, tokens, known).used)
    return [name for name in used if not (nexa.data.general_share and name == UNLABELLED)]


def on_new_shares(cursor: Sequence[Position]) -> tuple[Position, ...]:
    """Keep each domain's place, and forget which was due next: a domain that was left out must not catch up."""
    return tuple(position._replace(clock=0.0) for position in cursor)


def shares_text(domains: Sequence[str], shares: Sequence[float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in zip(domains, shares, strict=True) if share)


def step_sizes(batch: Batch, step: int) -> tuple[int, int]:
    """Return a step's global batch size and maximum sequence length, both in tokens."""
    return _ramped(batch.tokens_warmup, batch.tokens, step), _ramped(batch.seq_len_warmup, batch.seq_len, step)


def _ramped(ramp: Ramp | None, full: int, step: int) -> int:
    return full if ramp is None else ramp.start + (full - ramp.start) * min(step - 1, ramp.steps) // ramp.steps
