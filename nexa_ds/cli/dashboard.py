import contextlib
from pathlib import Path
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Run
from nexa_ds.errors import InputError


def command(
    run: Run,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the page as one file, and exit.")] = None,
    host: Annotated[str, Option(help="The address to listen on. The page has no password.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes a free one.")] = 8050,
) -> None:
    """Show a run's losses, speed, experts and health, live.

    Example: nexa dashboard runs/mini
    """
    from nexa_ds.telemetry.charts import dashboard_content
    from nexa_ds.telemetry.dashboard import make_server, page

    if not (run / "events.jsonl").exists() and not (run / "metrics.jsonl").exists():
        raise InputError(f"{run} holds no run logs. Give the --out of `nexa pretrain`.")
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(page(dashboard_content(run)), encoding="utf-8")
        print(f"Wrote {html}")
        return
    with make_server(run, host, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving http://{host}:{server.server_port}/ until Ctrl-C", flush=True)
        server.serve_forever()
