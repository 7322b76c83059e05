"""A whole config: DeepSpeed's keys and the `nexa` section."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, Self

from pydantic import ValidationError, model_validator

from nexa_ds.config.deepspeed_sections import DERIVED, Bf16, DataTypes, ExpertParallel, FileMonitor, Fp16, Wandb, Zero
from nexa_ds.config.nexa_section import Nexa, Section, Threshold
from nexa_ds.errors import InputError

# What a run learns depends on these keys alone. All others may change between resumes.
_RECIPE = (
    "gradient_clipping",
    "nexa.steps",
    "nexa.seed",
    "nexa.model",
    "nexa.init",
    "nexa.reference_width",
    "nexa.data.mixture",
    "nexa.data.phases",
    "nexa.data.repeat",
    "nexa.data.general_share",
    "nexa.batch.tokens",
    "nexa.batch.seq_len",
    "nexa.optimizer",
    "nexa.schedule",
    "nexa.routing",
    "nexa.extra_losses",
)


class RunConfig(Section):
    """A validated, frozen config. `load_config` makes one from a name or a file."""

    zero_optimization: Zero = Zero()
    expert_parallel: ExpertParallel = ExpertParallel()
    bf16: Bf16 = Bf16()
    fp16: Fp16 = Fp16()
    data_types: DataTypes = DataTypes()
    gradient_clipping: Threshold = 1.0
    tensorboard: FileMonitor = FileMonitor()
    csv_monitor: FileMonitor = FileMonitor()
    wandb: Wandb = Wandb()
    nexa: Nexa = Nexa()

    @model_validator(mode="before")
    @classmethod
    def _drop_derived(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if not (key in DERIVED and value == "auto")}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.bf16.enabled is True and self.fp16.enabled is True:
            raise ValueError("bf16.enabled and fp16.enabled are both true; choose one")
        if self.nexa.model.num_experts % self.expert_parallel.autoep_size:
            raise ValueError(
                f"expert_parallel.autoep_size ({self.expert_parallel.autoep_size}) must divide "
                f"nexa.model.num_experts ({self.nexa.model.num_experts})"
            )
        return self

    def check_ranks(self, ranks: int) -> None:
        """Raise unless expert and sequence parallelism fit this number of ranks."""
        sizes = {
            "expert_parallel.autoep_size": self.expert_parallel.autoep_size,
            "nexa.sequence_parallel": self.nexa.sequence_parallel,
        }
        for key, size in sizes.items():
            if ranks % size:
                raise InputError(
                    f"{key} ({size}) must divide the number of ranks ({ranks}). "
                    f"Start a multiple of {size} ranks, or pass --set {key}=1."
                )

    def precision(self, device_type: str, fast_bf16: bool) -> str:
        """Resolve the precision on such hardware: fp32, bf16 or fp16."""
        if self.fp16.enabled is True:
            return "fp16"
        if self.bf16.enabled is True or (self.bf16.enabled == "auto" and fast_bf16):
            return "bf16"
        return "fp16" if self.fp16.enabled == "auto" and device_type == "cuda" and not fast_bf16 else "fp32"

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with other values for some dotted keys."""
        settings = self.model_dump()
        for key, value in changes.items():
            *sections, name = key.split(".")
            reduce(getitem, sections, settings)[name] = value
        try:
            return self.model_validate(settings)
        except ValidationError as error:
            raise InputError(f"{error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None

    def recipe(self) -> dict[str, Any]:
        """Return the settings that decide what is learned, by dotted key."""
        settings = flatten(self.model_dump(mode="json"))
        return {key: value for key, value in settings.items() if key.startswith(_RECIPE)}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested dictionaries into one with dotted keys."""
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat
