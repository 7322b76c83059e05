"""Choose what to do when a micro-batch runs out of memory (OOM)."""

import mmap
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, cast

import torch.distributed as dist

from nexa_ds.batching.shaper import Shaper
from nexa_ds.cluster.out_of_memory import MICRO_TOKENS_CAP, RETURN_FREED_PAGES, Rescue, SaveAndRaise, is_out_of_memory
from nexa_ds.errors import NexaError
from nexa_ds.planning.layout import Cluster, advice
from nexa_ds.run.job import NOTES, Job, log_failure

_RESERVE_BYTES = 2**26


class OutOfMemory:
    """On OOM, has all ranks `save` the last finished step. The command then restarts if it can, and Python raises."""

    def __init__(self, job: Job, cluster: Cluster, shaper: Shaper, keeps_pages: bool, save: Callable[[], None]) -> None:
        self._job, self._cluster, self._shaper, self._keeps_pages = job, cluster, shaper, keeps_pages

        def log_and_save(message: str) -> None:
            job.recorder.event("memory", message)
            save()
            job.recorder.close()

        def log_and_fail(error: NexaError) -> NoReturn:
            log_failure(job, error)
            cast(Callable[[NexaError], NoReturn], fail)(error)

        notes, fail, seconds = job.out / NOTES, job.process.fail, job.start.config.nexa.guard.hang_seconds
        self._rescue = Rescue(notes, log_and_save, log_and_fail, seconds) if fail else SaveAndRaise(notes, log_and_save)
        prefix = job.world.team.from_first(lambda: uuid.uuid4().hex)
        self._rescue.listen(dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store()))
        # Room for the save's threads and buffers, as the heap may have grown to the process's limit. It is never
        # touched, so it counts towards such a limit and takes no memory.
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)
        job.watchdog.on_poll = self._rescue.poll

    @contextmanager
    def handled(self, step: int) -> Iterator[None]:
        """Wrap gradient accumulation, which changes nothing that a checkpoint holds."""
        self._rescue.step_in_progress = step
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            self._reserve.close()
            self._rescue.join_if_started()  # this may only be the echo of another rank's OOM
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            self._rescue.start(*self._remedy(step))
        finally:
            self._rescue.step_in_progress = None

    def close(self) -> None:
        self._reserve.close()
        self._rescue.close()

    def _remedy(self, step: int) -> tuple[dict[str, str], str]:
        """Return the environment to restart with, which is empty if a restart cannot help, and the message."""
        world, config, tokens = self._job.world, self._job.start.config, self._shaper.largest_tokens
        batch, may_restart = config.nexa.batch, self._job.process.is_ours
        where = f"Out of memory on {world.name(world.team.rank)} in step {step}, "
        where += f"with micro-batches of {tokens:,} tokens."
        if may_restart and batch.adaptive and tokens > batch.seq_len:
            return {MICRO_TOKENS_CAP: str(tokens - 1)}, f"{where} Going on with smaller ones."
        if may_restart and self._keeps_pages:  # gaps in a kept heap can use up the room of a step that fits
            return {RETURN_FREED_PAGES: "1"}, f"{where} Going on, more slowly, by returning freed memory."
        if tokens <= batch.seq_len:
            return {}, f"{where} {advice(config, self._cluster)}"
        if may_restart:
            return {}, f"{where} Lower nexa.batch.micro_tokens, or set nexa.batch.adaptive=true."
        return {}, f"{where} Finished steps are saved. Resume with a lower nexa.batch.micro_tokens."
