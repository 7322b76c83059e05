import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Dtype, Json, Model
from nexa_ds.errors import InputError


def command(
    model: Model,
    prompt: Annotated[list[str], Option(metavar="TEXT", help="The text to follow. Repeatable.", show_default=False)],
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page.")] = None,
    layer: Annotated[
        list[int] | None, Option(help="Show this layer; -1 is the last. Repeatable.  [default: all]")
    ] = None,
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Colour a text by the experts that take each token, layer by layer.

    Example: nexa experts runs/mini --prompt "The enzyme binds its substrate" --prompt "Let G be a group"
    """
    from nexa_ds.terminal import quiet_libraries, say

    quiet_libraries()
    from nexa_ds.dashboard.expert_view import print_routing, routing_page
    from nexa_ds.inference.expert_trace import trace_routing
    from nexa_ds.storage.pages import check_page_path, write_page

    if html:
        check_page_path(html.expanduser())
    routing = trace_routing(model.expanduser(), prompt, dtype)
    count = len(routing.traces[0].experts)
    if not all(-count <= one < count for one in layer or ()):
        raise InputError(f"{model} has the layers 0 to {count - 1}. Give --layer one of those.")
    layers = [one % count for one in layer or range(count)]
    if html:
        write_page(html.expanduser(), routing_page(routing, layers))
        say(f"Wrote {html}")
    if as_json:
        for trace in routing.traces:
            shown = [trace.experts[one] for one in layers]
            own = {"layers": layers, "experts": shown, "domains": routing.domains, "shares": routing.shares(shown)}
            print(json.dumps(asdict(trace) | own))
    elif not html:
        print_routing(routing, layers)
