"""Log each step's timings, and tune micro-batch size, load balancing and prefetching from them."""

import math
import os
import time
from collections.abc import Sequence
from statistics import mean
from typing import Any

from nexa_ds.batching.shaper import Shaper
from nexa_ds.cluster.out_of_memory import MICRO_TOKENS_CAP
from nexa_ds.cluster.precision import DTYPES
from nexa_ds.cluster.ranks import World
from nexa_ds.config import RunConfig
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Step
from nexa_ds.engine.clock import Clock
from nexa_ds.model.spec import model_sizes
from nexa_ds.planning.layout import Cluster
from nexa_ds.planning.memory import estimate_memory, vocabulary
from nexa_ds.telemetry.probes import Probes, peak_flops
from nexa_ds.telemetry.recorder import Recorder, Report

_CPU_START_TOKENS = 8192  # beyond this a CPU gains little, and loses its cache
_UNREPRESENTATIVE_STEPS = 1  # the first compiles, and faults its pages in


class Autotuner:
    """Measures each step on all ranks, and tunes `shaper` and the dataloader. That never changes a batch's content."""

    def __init__(
        self,
        config: RunConfig,
        world: World,
        cluster: Cluster,
        precision: str,
        dataloader: DataLoader,
        recorder: Recorder,
    ) -> None:
        nexa, team = config.nexa, world.team
        self._team, self._dataloader, self._recorder = team, dataloader, recorder
        self._adaptive, self._group = nexa.batch.adaptive, nexa.sequence_parallel
        self._sizes = model_sizes(nexa.model, vocabulary(config))
        self._memory = estimate_memory(config, team.size, cluster.device, cluster.width)
        self.probes = Probes(world.device, world.local_size)
        rates, spares = zip(
            *team.gather((peak_flops(world.device, DTYPES[precision]), self.probes.latest.spare_bytes)), strict=True
        )
        self._peak_flops = sum(rates)
        # Without adaptation the size must not depend on what else is running, or a resume would not be exact.
        start = (
            self._memory.tokens_within(min(spares)) if self._adaptive else self._memory.tokens_on(cluster.device_bytes)
        )
        if cluster.device == "cpu":
            start = min(start, _CPU_START_TOKENS * self._group)
        names = [world.name(rank) for rank in range(0, team.size, self._group)]
        cap = float(os.environ.get(MICRO_TOKENS_CAP, math.inf))
        self.shaper = Shaper(nexa.batch, names, team.rank // self._group, self._sizes.attention_tokens, start, cap)
        dataloader.select(self.shaper.own_share)
        recorder.event("shape", f"Micro-batches of up to {self.shaper.micro_tokens:,} tokens to begin with")
        self._steps_seen = 0
        self.step_seconds = 0.0
        self.timings: dict[str, float] = {}  # of the latest step
        self.restart_clock()

    def use(self, dataloader: DataLoader) -> None:
        self._dataloader = dataloader
        dataloader.select(self.shaper.own_share)

    def restart_clock(self) -> None:
        """Time the next step from now."""
        self._since = time.perf_counter()

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def log_and_tune(
        self, step: Step, metrics: dict[str, Any], clock: Clock, flags: tuple[int, bool, bool]
    ) -> list[Report]:
        """Exchange reports, log the step and tune the next. `flags` is (stop, save_overdue, save_failed)."""
        phases = clock.collect()
        times = (phases["compute"], phases["communication"], phases["optimizer"], time.perf_counter() - self._since)
        reports = [
            Report(*row)
            for row in self._team.exchange((*flags, self._dataloader.wait_seconds, *times, *self.probes.latest))
        ]
        self.step_seconds = time.perf_counter() - self._since
        self.restart_clock()
        flops = self._sizes.flops(step.tokens, step.squared_lengths)
        self.timings = {
            "step_seconds": self.step_seconds,
            "data_wait_ms": 1e3 * max(report.data_wait_seconds for report in reports),
            "tokens_per_second": metrics["tokens"] / self.step_seconds,
            "mfu": flops / self.step_seconds / self._peak_flops,
            "micro_tokens": self.shaper.micro_tokens,
        }
        shares = [self.shaper.share_tokens[rank // self._group] // self._group for rank in range(len(reports))]
        self._recorder.record_step(metrics | self.timings, reports, shares)
        self._steps_seen += 1
        if self._adaptive and self._steps_seen > _UNREPRESENTATIVE_STEPS:
            self._adapt(reports)
        return reports

    def _adapt(self, reports: Sequence[Report]) -> None:
        """Tune the shaper from all reports, so that ranks stay in agreement, and the dataloader from this rank's."""
        busy = [
            max(report.compute_seconds for report in reports[first : first + self._group])
            for first in range(0, len(reports), self._group)
        ]
        seconds = mean(
            report.compute_seconds + report.communication_seconds + report.optimizer_seconds for report in reports
        )
        limit = self._memory.tokens_within(min(report.spare_bytes for report in reports))
        decisions = self.shaper.adapt(busy, seconds, [report.cpu_load for report in reports], limit)
        self._dataloader.select(self.shaper.own_share)
        own = reports[self._team.rank]
        if decision := self._dataloader.adapt(self.step_seconds, own.cpu_load, own.gpu_load):
            decisions.append(("io", decision))
        for kind, message in decisions:
            self._recorder.event(kind, message)
