"""The DeepSpeed keys that Nexa passes on, and the reasons for those it refuses."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nexa_ds.config.nexa_section import Auto, Count, Positive, Section, Weight, Whole

_BATCH = "Nexa derives DeepSpeed's batch keys: set nexa.batch.tokens and nexa.batch.micro_tokens."
_WEIGHTS = "DeepSpeed's own save keeps one rank's experts: use `nexa export`."
DERIVED = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
REFUSED = {
    **dict.fromkeys(DERIVED, _BATCH),
    "managed_gradient_accumulation": _BATCH,
    "optimizer": "Set nexa.optimizer instead.",
    "scheduler": "Set nexa.schedule instead.",
    "activation_checkpointing": "Reentrant checkpointing detaches router logits: set nexa.activation_checkpointing.",
    "checkpoint": "DeepSpeed's checkpoints lose optimizer state across layouts: set nexa.checkpoint.",
    "elasticity": "Any run resumes on any number of ranks without it.",
    "curriculum_learning": "Set nexa.batch.seq_len_warmup instead.",
    "sequence_parallel_size": "Set nexa.sequence_parallel instead.",
    "zero_optimization.offload_param": "Only optimizer offload is supported; stage 3 shards the parameters.",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": _WEIGHTS,
    "nexa.model.attention_dropout": "Dropout would make a run depend on its layout.",
    "nexa.model.router_aux_loss_coef": "Set nexa.routing.balance_weight instead.",
    "nexa.model.rope_theta": "Set nexa.model.rope_parameters.rope_theta instead.",
}


class Offload(Section):
    """`zero_optimization.offload_optimizer`: keep the optimizer state in host memory."""

    device: Literal["none", "cpu"] = "none"
    pin_memory: bool | Auto = "auto"


class Zero(Section):
    """`zero_optimization`: the ZeRO stage and its buffers. `engine/settings.py` resolves "auto"."""

    stage: int = 1
    offload_optimizer: Offload = Offload()
    contiguous_gradients: bool = True
    round_robin_gradients: bool = False
    overlap_comm: bool | Auto = "auto"
    reduce_scatter: bool = True
    reduce_bucket_size: Count | Auto = "auto"
    allgather_bucket_size: Count | Auto = "auto"
    sub_group_size: Count | Auto = "auto"
    stage3_prefetch_bucket_size: Whole | Auto = "auto"
    stage3_param_persistence_threshold: Whole | Auto = "auto"
    stage3_max_live_parameters: Whole | Auto = "auto"
    stage3_max_reuse_distance: Whole | Auto = "auto"

    @model_validator(mode="after")
    def _no_silent_trap(self) -> Self:
        if self.stage not in (1, 2, 3):
            raise ValueError("stage must be 1, 2 or 3: stage 0 leaves experts out of the clipping norm")
        if not self.contiguous_gradients:
            raise ValueError("contiguous_gradients must stay true: false gives wrong expert gradients")
        if not self.reduce_scatter:
            raise ValueError("reduce_scatter must stay true: DeepSpeed reduces expert gradients only that way")
        if self.round_robin_gradients:
            raise ValueError("round_robin_gradients must stay false: it misplaces parameters in their partitions")
        return self


class ExpertParallel(Section):
    """`expert_parallel`: DeepSpeed's AutoEP, which shards each layer's experts over `autoep_size` ranks."""

    enabled: Literal[True] = True
    preset_model: Literal["qwen3_moe"] = "qwen3_moe"
    autoep_size: Count = 1
    use_grouped_mm: bool = True
    disable_triton_grouped_mm: bool = False
    async_split_plan: bool = False


class Bf16(Section):
    """`bf16`: mixed precision in bfloat16."""

    enabled: bool | Auto = "auto"


class Fp16(Section):
    """`fp16`: mixed precision in float16. A `loss_scale` of 0 means dynamic loss scaling."""

    enabled: bool | Auto = "auto"
    loss_scale: Weight = 0
    initial_scale_power: Annotated[int, Field(ge=0, le=100)] = 16
    loss_scale_window: Count = 1000
    hysteresis: Count = 2
    min_loss_scale: Positive = 1


class DataTypes(Section):
    """`data_types`: the precision of gradient accumulation. "auto" is fp32."""

    grad_accum_dtype: Literal["auto", "fp32"] = "auto"


class FileMonitor(Section):
    """`tensorboard` or `csv_monitor`. An empty `output_path` means a folder in the run directory."""

    enabled: bool = False
    output_path: str = ""
    job_name: str = "nexa"


class Wandb(Section):
    """`wandb`: logging to Weights & Biases."""

    enabled: bool = False
    project: str = "nexa"
    group: str | None = None
    team: str | None = None
