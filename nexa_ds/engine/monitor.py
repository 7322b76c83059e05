"""TensorBoard, Weights & Biases and CSV, through DeepSpeed's monitors."""

from pathlib import Path

from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

from nexa_ds.config import RunConfig
from nexa_ds.engine.settings import monitor_settings


class Monitors:
    """Writes scalar metrics to the monitors that the config enables."""

    def __init__(self, config: RunConfig, run: Path) -> None:
        self._master = MonitorMaster(get_monitor_config(monitor_settings(config, run)))

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._master.enabled:
            self._master.write_events([(name, value, step) for name, value in values.items()])

    def close(self) -> None:
        if self._master.wandb_monitor:
            import wandb

            wandb.finish()
