"""Translate a run config into DeepSpeed's config dictionaries."""

from typing import Any

from nexa_ds.config import RunConfig
from nexa_ds.model.families import family_of
from nexa_ds.model.spec import has_expert_matrices

GROUP_ELEMENTS = {"cpu": 2**24, "cuda": 2**27}  # of an optimizer group; each is copied to fp32 in its turn
BUCKET_ELEMENTS = {"cpu": 2**23, "cuda": 2**26}
_MOST_RANKS_IN_16_BITS = 8  # a ring rounds the sum at each rank: in bf16, 0.3% of error with 8 and 0.9% with 64


def reduces_in_fp32(stage: int, ranks: int) -> bool:
    """Whether ranks exchange gradients in fp32. Stage 1 does so once a step, and the others for each micro-batch."""
    return stage == 1 or ranks > _MOST_RANKS_IN_16_BITS


def deepspeed_settings(config: RunConfig, precision: str, device_type: str, ranks: int) -> dict[str, Any]:
    """Build the config for `deepspeed.initialize`, with every "auto" resolved."""
    zero, on_gpu, bucket = config.zero_optimization.model_dump(), device_type == "cuda", BUCKET_ELEMENTS[device_type]
    automatic = {
        "overlap_comm": on_gpu and ranks > 1,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "sub_group_size": GROUP_ELEMENTS[device_type],
        "stage3_prefetch_bucket_size": bucket,
        "stage3_param_persistence_threshold": 10 * config.nexa.model.hidden_size,
        "stage3_max_live_parameters": 4 * bucket,
        "stage3_max_reuse_distance": 4 * bucket,
    }
    zero = {key: automatic[key] if value == "auto" else value for key, value in zero.items()}
    if zero["stage"] == 1:
        # It reduces once, after the last micro-batch, so there is no backward pass left to overlap with.
        zero["overlap_comm"] = False
    offload = zero.pop("offload_optimizer")
    if offload["device"] == "cpu":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu and offload["pin_memory"] is not False}
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # the number of micro-batches changes from step to step
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": config.gradient_clipping,
        "zero_optimization": zero,
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": False},  # the gradient norm reveals overflow
        "fp16": config.fp16.model_dump() | {"enabled": precision == "fp16"},
        "timers": {"throughput": {"enabled": False}},  # it synchronises the device
    }
    if has_expert_matrices(model := config.nexa.model):
        preset = family_of(model.architecture).autoep
        settings["expert_parallel"] = config.expert_parallel.model_dump() | {"preset_model": preset}
    if zero["stage"] > 1:  # for stage 1, see gradients.py
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    if reduces_in_fp32(zero["stage"], ranks):
        settings["communication_data_type"] = "fp32"
    return settings
