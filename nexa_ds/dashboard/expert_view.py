"""Show which experts took each token, in a terminal or as a page."""

import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from nexa_ds.dashboard.labels import shortened
from nexa_ds.privacy import Redactor
from nexa_ds.terminal import PipeSafeConsole, printable

if TYPE_CHECKING:
    from nexa_ds.inference.expert_trace import RoutingTrace

_SHARES_SHOWN = 6
_NAMES_UNDER_A_TOKEN = 3
_LABEL_WIDTH = 20
# Light enough for black text, and no more than the eye tells apart.
_COLOURS = ("#8ec1f5", "#ffb35c", "#8fdc8f", "#f58f9f", "#c3a3f5", "#f5ee6e", "#6fe3dc", "#c9a583")
_GENERAL_COLOUR, _OTHERS_COLOUR = "#cdd1d8", "#ffffff"
_STYLE = """
body { margin: 0 auto; padding: 16px; max-width: 1100px; color: #1c2430; font: 15px/1.5 system-ui, sans-serif; }
h1 { font-size: 20px; } h2 { margin: 28px 0 0; font-size: 16px; } h1, h2, p { overflow-wrap: break-word; }
p { margin: 4px 0; } .quiet { margin-top: 10px; color: #5b6676; font-size: 13px; }
.text { display: flex; flex-wrap: wrap; align-items: flex-start; gap: 8px 3px; }
.text span { display: flex; flex-direction: column; max-width: 100%; border: 1px solid #cdd1d8; text-align: center; }
.text b { padding: 0 3px; white-space: pre-wrap; } .text small { padding: 0 3px; font-size: 11px; line-height: 1.4; }
.key { display: inline-block; max-width: calc(100% - 18px); margin: 2px 4px 2px 0; padding: 0 6px; color: #1c2430;
  border: 1px solid #cdd1d8; border-radius: 4px; }
"""


def print_routing(routing: "RoutingTrace", layers: Sequence[int]) -> None:
    """A token has the colour of its first expert. Where it has none, its experts' numbers follow it."""
    console, colours = PipeSafeConsole(width=None if sys.stdout.isatty() else 120, highlight=False), _colours(routing)
    is_coloured = console.color_system in ("256", "truecolor") and not console.no_color
    legend = Text("Experts:")
    for owner, experts in _by_owner(routing).items():
        legend.append(f"  {printable(owner)} " if any(routing.domains) else " ")
        legend.append(Text(" ").join(Text(f"[{one}]", f"black on {colours[owner]}") for one in experts))
    console.print(legend)
    for trace in routing.traces:
        console.print(Text(f"\nOver all layers: {_shares_line(routing, trace.experts)}", "bold"))
        for layer in layers:
            line = Text(f"layer {layer:<3}")
            for piece, experts in zip(trace.tokens, trace.experts[layer], strict=True):
                colour = colours[routing.owner(experts[0])]
                numbers = "" if is_coloured and colour != _OTHERS_COLOUR else f"[{','.join(map(str, experts))}]"
                line.append(printable(piece).replace("\n", "↵") + numbers, f"black on {colour}")
            console.print(line)
            console.print(Text(" " * 9 + _shares_line(routing, [trace.experts[layer]]), "dim"))


def routing_page(routing: "RoutingTrace", layers: Sequence[int]) -> str:
    """Each token stands over the names of its experts' domains. The page has no path, since it may be sent."""
    colours, redactor = _colours(routing), Redactor([Path(routing.model)])
    names = {owner: redactor.text(owner) for owner in colours}
    labels = shortened(names.values(), _LABEL_WIDTH)

    def key(owner: str, text: str) -> str:
        colour = colours.get(owner, _OTHERS_COLOUR)
        return f'<span class="key" style="background: {colour}">{escape(names.get(owner, owner))}&nbsp;{text}</span>'

    def shares(chosen: Sequence[list[list[int]]]) -> str:
        return " ".join(key(owner, f"{percent}%") for owner, percent in _percentages(routing, chosen))

    def token(piece: str, experts: list[int]) -> str:
        owners = [routing.owner(one) for one in experts]
        title = escape("; ".join(f"{one}: {names[owner]}" for one, owner in zip(experts, owners, strict=True)))
        lines = [
            f'<small style="background: {colours[owner]}">{escape(labels[names[owner]])}</small>'
            for owner in owners[:_NAMES_UNDER_A_TOKEN]
        ]
        if len(owners) > _NAMES_UNDER_A_TOKEN:
            lines.append(f"<small>{len(owners) - _NAMES_UNDER_A_TOKEN} more</small>")
        text = escape(piece.replace("\n", "↵")) or "&nbsp;"
        return f'<span title="{title}"><b style="background: {colours[owners[0]]}">{text}</b>{"".join(lines)}</span>'

    body = [f"<h1>The experts of {escape(redactor.name(routing.model))}</h1>"]
    if any(routing.domains):
        keys = (key(owner, f"({', '.join(map(str, own))})") for owner, own in _by_owner(routing).items())
        body.append(f'<p class="quiet">Each domain, with its experts:</p><p>{" ".join(keys)}</p>')
    body.append(
        '<p class="quiet">Under each token are its experts, the first choice on top. The most used have a colour.</p>'
    )
    for trace in routing.traces:
        body.append(f"<h2>{escape(trace.prompt[:200])}</h2><p>Over all layers: {shares(trace.experts)}</p>")
        for layer in layers:
            body.append(f'<p class="quiet">Layer {layer}: {shares([trace.experts[layer]])}</p><p class="text">')
            body += [token(*own) for own in zip(trace.tokens, trace.experts[layer], strict=True)]
            body.append("</p>")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    return f'<!doctype html><html lang="en">{head}<title>Experts</title><style>{_STYLE}</style>{"".join(body)}</html>\n'


def _by_owner(routing: "RoutingTrace") -> dict[str, list[int]]:
    owners: dict[str, list[int]] = {}
    for expert in range(len(routing.domains)):
        owners.setdefault(routing.owner(expert), []).append(expert)
    return owners


def _colours(routing: "RoutingTrace") -> dict[str, str]:
    """A colour for each of the domains that these texts use most. General experts are grey, and the others white."""
    owners = _by_owner(routing)
    colours = dict.fromkeys(owners, _OTHERS_COLOUR)
    general = [owner for owner, own in owners.items() if any(routing.domains) and not routing.domains[own[0]]]
    by_use = routing.shares([layer for trace in routing.traces for layer in trace.experts])
    most_used = [owner for owner in dict.fromkeys([*by_use, *owners]) if owner not in general][: len(_COLOURS)]
    in_order = [owner for owner in owners if owner in most_used]
    return colours | dict(zip(in_order, _COLOURS, strict=False)) | dict.fromkeys(general, _GENERAL_COLOUR)


def _percentages(routing: "RoutingTrace", layers: Sequence[list[list[int]]]) -> list[tuple[str, int]]:
    """The largest shares and then the rest, as "others", rounded so that they sum to 100."""
    shares = list(routing.shares(layers).items())
    if len(shares) > _SHARES_SHOWN + 1:
        shares[_SHARES_SHOWN:] = [("others", sum(share for _, share in shares[_SHARES_SHOWN:]))]
    percents = [int(100 * share) for _, share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda at: percents[at] - 100 * shares[at][1])
    for at in by_remainder[: 100 - sum(percents)]:
        percents[at] += 1
    return [(owner, percent) for (owner, _), percent in zip(shares, percents, strict=True)]


def _shares_line(routing: "RoutingTrace", layers: Sequence[list[list[int]]]) -> str:
    return printable(" · ".join(f"{owner} {percent}%" for owner, percent in _percentages(routing, layers)))
