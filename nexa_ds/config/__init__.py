"""One typed, frozen, validated run config."""

from nexa_ds.config.loading import load_config, parse_config
from nexa_ds.config.run import RunConfig

__all__ = ["RunConfig", "load_config", "parse_config"]
