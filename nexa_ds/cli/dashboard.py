import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nexa_ds.errors import InputError


def command(
    run: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories to compare.", show_default=False)],
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the page as one file, and exit.")] = None,
    host: Annotated[
        str, Option(help="The address to listen on. Beyond loopback, the page needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes a free one.")] = 8050,
) -> None:
    """Show runs' states, losses, benchmarks, speed and experts, live.

    Example: nexa dashboard runs/mini runs/mini-annealed
    """
    from nexa_ds.dashboard.charts import Dashboard
    from nexa_ds.dashboard.server import make_server, page
    from nexa_ds.dashboard.status import has_been_opened
    from nexa_ds.storage.pages import write_page
    from nexa_ds.terminal import say

    runs = [one.expanduser() for one in run]
    unstarted = [one for one in runs if not has_been_opened(one)]
    for folder in unstarted:
        if any(folder.glob("*/events.jsonl")):
            raise InputError(f"{folder} is a folder of runs. To compare them, pass {folder}/*")
        if html or folder.is_file() or any(folder.glob("*.json")):
            raise InputError(f"{folder} holds no run logs. Give the --out of `nexa pretrain`.")
    if html:
        write_page(html.expanduser(), page(Dashboard(runs, to_send=True).content()))
        print(f"Wrote {html}")
        return
    with make_server(runs, host, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving {server.address} until Ctrl-C", flush=True)
        for folder in unstarted:
            say(f"No job has opened {folder} yet. The page waits for one.")
        server.serve_forever()
