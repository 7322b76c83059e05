"""Show which experts took each token, in a terminal or as a page."""

import colorsys
import sys
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from rich.text import Text

from nexa_ds.telemetry.terminal import _Console, _printable

if TYPE_CHECKING:
    from nexa_ds.inference.expert_trace import _Routing

_SHARES_SHOWN = 4
_STYLE = """
body { margin: 0 auto; padding: 16px; max-width: 1100px; color: #1c2430; font: 15px/1.5 system-ui, sans-serif; }
h1 { font-size: 20px; } h2 { margin: 28px 0 0; font-size: 16px; } h1, h2, p { overflow-wrap: anywhere; }
p { margin: 4px 0; } .quiet { margin-top: 10px; color: #5b6676; font-size: 13px; }
.text { white-space: pre-wrap; line-height: 2; }
.text span { padding: 3px 0 6px; border-right: 1px solid white; }
.key { display: inline-block; margin: 2px 10px 2px 0; } .key b { margin-right: 3px; padding: 1px 7px; }
"""


def _print_routing(routing: "_Routing", layers: Sequence[int]) -> None:
    """A token has the colour of its first expert. Without colours, its experts' numbers follow it."""
    console, colours = _Console(width=None if sys.stdout.isatty() else 120, highlight=False), _colours(routing)
    is_coloured = console.color_system in ("256", "truecolor") and not console.no_color
    legend = Text("Experts:")
    for owner, experts in _by_owner(routing).items():
        legend.append(f"  {_printable(owner)} " if any(routing.domains) else " ")
        legend.append(Text(" ").join(Text(f"[{one}]", f"black on {colours[one]}") for one in experts))
    console.print(legend)
    for trace in routing.traces:
        console.print(Text(f"\nOver all layers: {_shares(routing, trace.experts)}", "bold"))
        for layer in layers:
            line = Text(f"layer {layer:<3}")
            for piece, experts in zip(trace.tokens, trace.experts[layer], strict=True):
                numbers = "" if is_coloured else f"[{','.join(map(str, experts))}]"
                line.append(_printable(piece).replace("\n", "↵") + numbers, f"black on {colours[experts[0]]}")
            console.print(line)
            console.print(Text(" " * 9 + _shares(routing, [trace.experts[layer]]), "dim"))


def _routing_page(routing: "_Routing", layers: Sequence[int]) -> str:
    colours, body = _colours(routing), [f"<h1>The experts of {escape(routing.model)}</h1><p>"]
    for owner, experts in _by_owner(routing).items():
        keys = "".join(f'<b style="background: {colours[one]}">{one}</b>' for one in experts)
        body.append(f'<span class="key">{keys} {escape(owner)}</span>')
    body.append('</p><p class="quiet">A token has the colour of its first expert, and is underlined by the others.</p>')
    for trace in routing.traces:
        body.append(
            f"<h2>{escape(trace.prompt[:200])}</h2><p>Over all layers: {escape(_shares(routing, trace.experts))}</p>"
        )
        for layer in layers:
            shares = escape(_shares(routing, [trace.experts[layer]]))
            body.append(f'<p class="quiet">Layer {layer}: {shares}</p><p class="text">')
            for piece, experts in zip(trace.tokens, trace.experts[layer], strict=True):
                edges = [0, *(75 + 25 * index / max(1, len(experts) - 1) for index in range(len(experts) - 1)), 100]
                bands = (f"{colours[one]} {edges[at]:.0f}% {edges[at + 1]:.0f}%" for at, one in enumerate(experts))
                names = escape("; ".join(f"{one}: {routing.owner(one)}" for one in experts))
                body.append(f'<span title="{names}" style="background: linear-gradient({", ".join(bands)})">')
                body.append(f"{escape(piece)}</span>")
            body.append("</p>")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    return f'<!doctype html><html lang="en">{head}<title>Experts</title><style>{_STYLE}</style>{"".join(body)}</html>\n'


def _by_owner(routing: "_Routing") -> dict[str, list[int]]:
    owners: dict[str, list[int]] = {}
    for expert in range(len(routing.domains)):
        owners.setdefault(routing.owner(expert), []).append(expert)
    return owners


def _colours(routing: "_Routing") -> dict[int, str]:
    """A hue for each domain, in which its experts are shades. General experts are grey."""
    owners, colours = _by_owner(routing), {}
    for index, experts in enumerate(owners.values()):
        is_general = any(routing.domains) and not routing.domains[experts[0]]
        for place, expert in enumerate(experts):
            light = 0.85 - 0.2 * place / len(experts) - 0.13 * (index % 2 and not is_general)
            rgb = colorsys.hls_to_rgb(index / len(owners), light, 0 if is_general else 0.8)
            colours[expert] = "#" + "".join(f"{round(255 * part):02x}" for part in rgb)
    return colours


def _shares(routing: "_Routing", layers: Sequence[list[list[int]]]) -> str:
    shown = list(routing.shares(layers).items())[:_SHARES_SHOWN]
    return _printable(" · ".join(f"{owner} {share:.0%}" for owner, share in shown))
