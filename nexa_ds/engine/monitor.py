"""TensorBoard and CSV, through DeepSpeed's monitors, and Weights & Biases."""

import re
import uuid
from pathlib import Path
from typing import Any

from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

from nexa_ds.config import RunConfig
from nexa_ds.config.deepspeed_sections import Wandb
from nexa_ds.keys import key64
from nexa_ds.storage.files import write_text


class Monitors:
    """Writes scalar metrics to the monitors that the config enables, on the first rank."""

    def __init__(self, config: RunConfig, run: Path, is_first: bool) -> None:
        self._master = MonitorMaster(get_monitor_config(_settings(config, run)))
        self._wandb = _wandb_run(config.wandb, run) if config.wandb.enabled and is_first else None
        self._files: dict[str, str] = {}  # the name of the metric in each CSV file

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._master.enabled:
            self._master.write_events([(self._tag(name), value, step) for name, value in values.items()])
        if self._wandb:
            self._wandb.log({self._tag(name): value for name, value in values.items()} | {"step": step})

    def go_on_from(self, step: int) -> None:
        """TensorBoard then hides what was written of later steps, before a kill or a rollback."""
        if board := self._master.tb_monitor:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            restart = Event(session_log=SessionLog(status=SessionLog.START))
            board.summary_writer.file_writer.add_event(restart, step + 1)

    def _tag(self, name: str) -> str:
        """A metric's name, made fit for a file and a CSV cell. One that had to change gets a hash, to stay distinct."""
        group, _, own = name.partition("/")
        safe = (
            re.sub(r"(?<![^/])[=+@-]|[\x00-\x1f\x7f-\x9f]", "_", own)
            .encode(errors="replace")[:200]
            .decode(errors="ignore")
        )
        is_fit = safe == own and self._files.setdefault(re.sub("[/ ]", "_", name), name) == name
        return name if is_fit else f"{group}/{safe}-{key64(ascii(own)) % 2**32:08x}"

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()


def _wandb_run(settings: Wandb, run: Path) -> Any:
    """One for all of a run's jobs. The step is logged as a value, since W&B drops a row whose own step goes back."""
    import wandb

    if not (file := run / "wandb-id").exists():
        write_text(file, uuid.uuid4().hex)
    opened = wandb.init(settings.team, settings.project, group=settings.group, id=file.read_text(), resume="allow")
    opened.define_metric("*", step_metric="step")
    return opened


def _settings(config: RunConfig, run: Path) -> dict[str, Any]:
    """The engine does not get these, as it would log each rank's scaled loss by sample."""
    settings = {name: getattr(config, name).model_dump() for name in ("tensorboard", "csv_monitor")}
    return {name: own | {"output_path": own["output_path"] or str(run / name)} for name, own in settings.items()}
