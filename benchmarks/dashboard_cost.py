"""The dashboard of a long run on many ranks: the time to open it, and the time and memory of a poll."""

import argparse
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

from common import HERE, NEXA

if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--steps", type=int, default=100_000)
    flags.add_argument("--ranks", type=int, default=16)
    options = flags.parse_args()
    sys.path.append(str(HERE.parent / "tests/support"))
    tools = import_module("browser")
    with TemporaryDirectory(prefix="nexa-benchmark-") as scratch, tools.chromium() as browser:
        steps, page = options.steps, browser.new_page(viewport={"width": 1400, "height": 900})
        run = tools.made_up(Path(scratch, "run"), steps, 16, options.ranks, spike=steps // 3, evaluations=200)
        server = subprocess.Popen([*NEXA, "dashboard", str(run), "--port", "0"], stdout=subprocess.PIPE, text=True)
        try:
            assert server.stdout
            address, started = server.stdout.readline().split()[1], time.perf_counter()
            page.goto(address)
            page.wait_for_selector("#charts section:last-child .js-plotly-plot")
            opening, seconds = time.perf_counter() - started, []
            highest = page.evaluate("Math.max(...document.querySelector('.js-plotly-plot').data[0].y)")
            page.close()
            for first in range(steps + 1, steps + 200, 6):
                tools.add_steps(run, range(first, first + 6), options.ranks)
                started = time.perf_counter()
                build_opener(ProxyHandler({})).open(f"{address}content.json").read()
                seconds.append(time.perf_counter() - started)
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.kill()
        size = sum(os.path.getsize(log) for log in run.glob("*.jsonl"))
    print(f"{size / 1e6:,.0f} MB of logs. The page opens in {opening:.2f} s, on a server that has just started.")
    print(f"A poll takes {1e3 * median(seconds):.0f} ms, and at most {1e3 * max(seconds):.0f} ms.")
    print(f"The server's peak memory is {int(status.partition('VmHWM:')[2].split()[0]) / 1e3:.0f} MB.")
    print(f"A spike of one step is {'drawn' if highest == 20 else 'MISSING'}.")
