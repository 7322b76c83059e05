"""Which experts belong to which domain."""

from collections.abc import Mapping, Sequence

from nexa_ds.config.nexa_section import UNLABELLED, Routing
from nexa_ds.errors import InputError, did_you_mean


def assign_experts(
    domains: Sequence[str], shares: Sequence[float], experts: int, routing: Routing
) -> dict[str, list[int]]:
    """Assign experts to domains in proportion to their mixture shares. Unassigned experts are general.

    Domains take consecutive intervals of the specialist experts, so small domains share one.
    """
    _check_names(routing, domains)
    present = {name: share for name, share in zip(domains, shares, strict=True) if share}
    if not routing.domain_weight or len(present) < 2 or experts < 2:
        return {}
    taken = {expert for own in routing.experts.values() for expert in own}
    free = [expert for expert in _spread(experts) if expert not in taken]
    general = max(1, experts // 4) if routing.general_experts == "auto" else routing.general_experts
    specialists = len(free) - general
    others = {name: share for name, share in present.items() if name not in routing.experts}
    assigned, start = dict(routing.experts), 0.0
    for name in sorted(others, key=lambda name: (-others[name], name)):
        end = start + others[name] / sum(others.values()) * specialists
        if specialists > 0 and name != UNLABELLED:
            middle = min(int((start + end) / 2), specialists - 1)
            assigned[name] = sorted(free[round(start) : round(end)] or [free[middle]])
        start = end
    return dict(sorted(assigned.items()))


def _inherited_experts(
    domains: Sequence[str], shares: Sequence[float], experts: int, routing: Routing, trained: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    """As `assign_experts`, unless experts have been `trained` for domains. Then only `routing.experts` changes any."""
    if not trained:
        return assign_experts(domains, shares, experts, routing)
    _check_names(routing, [*domains, *trained])
    return dict(sorted({**trained, **routing.experts}.items()))


def _check_names(routing: Routing, domains: Sequence[str]) -> None:
    for name in routing.experts:
        if name not in domains:
            raise InputError(
                f"nexa.routing.experts.{name} is not a domain of the corpus. {did_you_mean(name, set(domains))}"
            )


def _spread(experts: int) -> list[int]:
    """Order the experts by bit reversal, so that neighbours fall in different halves, quarters and so on.

    A rank holds a contiguous range, so this spreads a domain over the ranks without knowing their number.
    """
    reversed_bits = [f"{index:032b}"[::-1] for index in range(experts)]
    return [sorted(reversed_bits).index(bits) for bits in reversed_bits]
