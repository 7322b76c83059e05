"""The start-up check as a job takes it: once for each node, and open to Ctrl-C."""

from functools import cache, partial
from typing import cast

from nexa_ds.cluster.stopping import Stop
from nexa_ds.engine.kernel_choice import KernelChoice, choose_kernels
from nexa_ds.errors import Interrupted
from nexa_ds.run.job import Job
from nexa_ds.telemetry.logs import rows_backwards
from nexa_ds.terminal import say


def settle_kernels(job: Job) -> KernelChoice:
    """On the same hardware, rank 0 keeps the run's earlier choice of kernels, and other nodes take rank 0's."""
    world, choose = job.world, partial(choose_kernels, job.start.config, job.precision, job.world.device)
    first = world.hosts.index(world.hosts[world.team.rank])
    starts = (row for row, _ in rows_backwards(job.out / "events.jsonl") if row["kind"] == "start")
    say_once = cache(say)

    def on_wait() -> None:
        say_once("Checking the kernels for this device and model. Later runs reuse the result.")
        if job.process.stop.reason() == Stop.SIGNAL:
            raise Interrupted("Interrupted while checking the kernels. The same command goes on from here.")

    with job.watchdog.paused():  # the check has its own time limit
        own = world.team.from_first(lambda: choose(earlier=next(starts, {}).get("choice"), on_wait=on_wait))
        if first and world.team.rank == first:
            own = choose(earlier=own.outcome.stored)
        choices = cast(list[KernelChoice], world.team.gather(own))
    for notice in dict.fromkeys(notice for choice in choices for notice in choice.notices):
        job.recorder.event("kernel", notice)
    return choices[first]
