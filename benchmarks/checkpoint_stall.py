"""How long saving `mini` holds training up, beside DeepSpeed's own `save_checkpoint`."""

import shutil
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median
from typing import Any

from common import MINI, parser, sets, workspace

from nexa_ds.cluster.environment import TUNABLES

ROUNDS = 4


def measure(trainer: Any) -> None:
    """Steps follow no save, Nexa's and DeepSpeed's in turn. A stall is the save call and any wait for its writer."""
    blocked, whole, run = defaultdict(list), defaultdict(list), trainer._run
    hold, holds = run.saver.hold, []

    def timed_hold() -> None:
        started = time.perf_counter()
        hold()
        holds.append(time.perf_counter() - started)

    run.saver.hold = timed_hold
    saves = {
        "none": lambda: None,
        "Nexa": run.save,
        "DeepSpeed": lambda: run.engine.deepspeed.save_checkpoint(trainer.out / "own"),
    }
    for name in ["none"] * 2 + list(saves) * ROUNDS:
        started = time.perf_counter()
        saves[name]()
        call = time.perf_counter() - started
        trainer.train_step()
        whole[name].append(time.perf_counter() - started)
        blocked[name].append(call + holds[-1])
        run.saver.finish()
        shutil.rmtree(trainer.out / "own", ignore_errors=True)
    plain = median(whole["none"][2:])
    for name in ("Nexa", "DeepSpeed"):
        print(
            f"RESULT {name}: blocked {median(blocked[name]):.3f} s; "
            f"save and next step take {median(whole[name]) - plain:.2f} s more than a step of {plain:.2f} s"
        )
    print(f"RESULT blocked time, Nexa over DeepSpeed: {median(blocked['Nexa']) / median(blocked['DeepSpeed']):.3f}")
    extra = (median(whole["Nexa"]) - plain) / (median(whole["DeepSpeed"]) - plain)
    print(f"RESULT extra time, Nexa over DeepSpeed: {extra:.3f}")


if __name__ == "__main__" and "--config" in sys.argv:
    from turns import run_with

    run_with(measure)
elif __name__ == "__main__":
    with workspace(parser(__doc__).parse_args().data, 32_768) as (folder, corpus):
        settings = sets(MINI | {"nexa.batch.adaptive": False, "nexa.checkpoint.keep": 1})
        command = [
            "env",
            f"GLIBC_TUNABLES={TUNABLES}",
            sys.executable,
            __file__,
            "--config",
            "mini",
            f"--data={corpus}",
            f"--out={folder}/run",
        ]
        lines = subprocess.run([*command, *settings], stdout=subprocess.PIPE, text=True).stdout.splitlines()
        print("\n".join(line.removeprefix("RESULT ") for line in lines if line.startswith("RESULT ")))
