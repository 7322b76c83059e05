"""TensorBoard, Weights & Biases and CSV, through DeepSpeed's monitors."""

import re
from pathlib import Path
from typing import Any

from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

from nexa_ds.config import RunConfig
from nexa_ds.keys import key64

MONITORS = ("tensorboard", "csv_monitor", "wandb")


class Monitors:
    """Writes scalar metrics to the monitors that the config enables."""

    def __init__(self, config: RunConfig, run: Path) -> None:
        self._master = MonitorMaster(get_monitor_config(monitor_settings(config, run)))
        self._files: dict[str, str] = {}  # the name of the metric in each CSV file

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._master.enabled:
            self._master.write_events([(self._tag(name), value, step) for name, value in values.items()])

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
        if self._master.wandb_monitor:
            import wandb

            wandb.finish()


def monitor_settings(config: RunConfig, run: Path) -> dict[str, Any]:
    """Build the monitors' config. The engine does not get it, as it would log each rank's scaled loss by sample."""
    settings = {name: getattr(config, name).model_dump() for name in MONITORS}
    for name in ("tensorboard", "csv_monitor"):
        settings[name]["output_path"] = settings[name]["output_path"] or str(run / name)
    return settings
