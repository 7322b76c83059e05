"""TensorBoard, Weights & Biases and CSV, through DeepSpeed's monitors."""

import re
from pathlib import Path

from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

from nexa_ds.config import RunConfig
from nexa_ds.engine.settings import monitor_settings
from nexa_ds.keys import key64


def _tag(name: str) -> str:
    """A metric's name as a file's name and a CSV cell. One that had to change gets a hash, and so stays distinct."""
    group, _, own = name.partition("/")
    safe = re.sub(r"^[=+@-]|(?<=/)[=+@-]|[\x00-\x1f\x7f-\x9f]", "_", own).encode(errors="replace")[:200]
    return name if (text := safe.decode(errors="ignore")) == own else f"{group}/{text}-{key64(ascii(own)) % 2**32:08x}"


class Monitors:
    """Writes scalar metrics to the monitors that the config enables."""

    def __init__(self, config: RunConfig, run: Path) -> None:
        self._master = MonitorMaster(get_monitor_config(monitor_settings(config, run)))

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._master.enabled:
            self._master.write_events([(_tag(name), value, step) for name, value in values.items()])

    def close(self) -> None:
        if self._master.wandb_monitor:
            import wandb

            wandb.finish()
