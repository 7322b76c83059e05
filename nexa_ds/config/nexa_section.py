"""The `nexa` section of a config. docs/configuration.md lists the same keys."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

Count = Annotated[int, Field(gt=0, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
Weight = Annotated[float, Field(ge=0, le=1e12)]
Threshold = Annotated[float, Field(ge=0, le=1e100)]  # only compared or divided, so it may be huge to switch it off
_Width = Annotated[int, Field(gt=0, le=2**20)]
_Few = Annotated[int, Field(gt=0, le=4096)]
_MAX_BATCH_TOKENS, MAX_VOCABULARY = 2**30, 2**24
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Auto = Literal["auto"]
OWN_ARCHITECTURES = ("qwen3_moe", "mixtral")  # those that Nexa builds from the fields of `Model` alone
UNLABELLED = "unlabelled"  # the domain of records whose label is empty


def domain_name(label: str) -> str:
    """Normalise a domain's name, so that letter case and spacing do not matter."""
    return " ".join(label.split()).lower()


_Mixture = Annotated[
    dict[str, Threshold],
    AfterValidator(lambda mixture: {domain_name(name): weight for name, weight in mixture.items()}),
]


class Section(BaseModel):
    """A frozen part of a config, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Rope(Section):
    """Rotary position embeddings, and their scaling for a longer context."""

    rope_type: Literal["default", "linear", "yarn", "llama3"] = "default"
    rope_theta: Positive = 10_000.0
    factor: Annotated[float, Field(ge=1, le=1e12)] | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None  # of llama3
    high_freq_factor: Positive | None = None

    @model_validator(mode="after")
    def _factor_goes_with_scaling(self) -> Self:
        if (self.rope_type == "default") != (self.factor is None):
            raise ValueError("scaling needs a factor (new context over old), and the default type takes none")
        of_llama3 = self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings
        if self.rope_type == "llama3" and not all(of_llama3):
            raise ValueError("llama3 needs low_freq_factor, high_freq_factor and original_max_position_embeddings")
        if self.rope_type != "llama3" and any(of_llama3[:2]):
            raise ValueError("low_freq_factor and high_freq_factor are for llama3; set them to null")
        return self


class Parent(Section):
    """Which model is frozen."""

    name: str = ""  # on the Hub, or else its folder's
    revision: str = ""  # on the Hub
    digest: str = ""  # of its weights, in whatever files they lie


class Expert(Section):
    """A domain's expert, of which each layer has one."""

    domain: str
    width: _Width
    is_trained: bool = True  # or else it is inherited, and frozen
    is_studied: bool = False  # it was trained on a study, under its router
    origin: str = ""  # in a few words, for the model card


class Added(Section):
    """Small experts beside the MLPs of a frozen parent. Nexa fills in all but `routed` when a run begins."""

    routed: bool = True  # or else one expert takes every token
    weighing: Literal["sigmoid", "softmax"] = "sigmoid"  # of a token's two experts, as the exported class does it
    first_layer: Whole = 0  # earlier layers have no experts
    parent: Parent = Parent()
    experts: list[Expert] = []  # reports count them from 1, since 0 is the parent alone

    @property
    def by_domain(self) -> dict[str, list[int]]:
        return {expert.domain: [index] for index, expert in enumerate(self.experts, 1) if self.routed}

    @property
    def takes_one_domain(self) -> bool:
        """Whether a token gets one domain's expert at most, and no blend. Only the class with sigmoids can do that."""
        return self.weighing == "sigmoid" and len(self.experts) > 1 and any(one.is_studied for one in self.experts)


class Model(Section):
    """The model's shape, in the fields of a Qwen3-MoE config.

    An open model that trains as its own class has `hf_config`, and the other fields then repeat what that says.
    """

    hidden_size: _Width = 128
    num_hidden_layers: _Few = 4
    num_attention_heads: _Few = 4
    num_key_value_heads: Count = 2
    head_dim: _Width | None = None
    num_experts: _Few = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: _Width = 128
    max_position_embeddings: Count = 512
    vocab_size: Annotated[int, Field(gt=0, le=MAX_VOCABULARY)] | None = None
    rope_parameters: Rope = Rope()
    rms_norm_eps: Positive = 1e-6
    initializer_range: Positive = 0.02
    norm_topk_prob: bool = True
    tie_word_embeddings: bool = True
    architecture: str = "qwen3_moe"  # its model_type in `transformers`
    sliding_window: Count | None = None
    hf_config: dict[str, Any] | None = None  # an open model's config.json
    position_limit: Count | None = None  # past it, the model has no positions, or its RoPE depends on the batch
    packed: bool = True  # or else each document takes a row of its own
    added: Added | None = None  # then the fields above are the parent's, but `moe_intermediate_size` is a new expert's

    @property
    def longest_chunk(self) -> int:
        return min(self.max_position_embeddings, self.position_limit or self.max_position_embeddings)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def with_added(self, **changes: Any) -> Self:
        return self.model_copy(update={"added": (self.added or Added()).model_copy(update=changes)})

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if self.added and self.moe_intermediate_size % 8:
            raise ValueError(f"moe_intermediate_size is {self.moe_intermediate_size}; servers need a multiple of 8")
        if self.hf_config is not None:
            return self
        if self.added:
            raise ValueError("added experts need a dense open model; pass --init-from MODEL")
        if self.architecture not in OWN_ARCHITECTURES:
            raise ValueError("architecture must be qwen3_moe or mixtral; any other comes from --init-from")
        sizes = {
            "hidden_size": self.hidden_size,
            "moe_intermediate_size": self.moe_intermediate_size,
            "head_dim (hidden_size / num_attention_heads unless set)": self.head_size,
        }
        for name, size in sizes.items():
            if size % 8 or not size:
                raise ValueError(f"{name} is {size}; the grouped matmul and attention kernels need a multiple of 8")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(f"num_key_value_heads must divide num_attention_heads ({self.num_attention_heads})")
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok must not exceed num_experts ({self.num_experts})")
        if self.architecture == "mixtral" and not self.norm_topk_prob:
            raise ValueError("norm_topk_prob must be true, since Mixtral always normalises")
        if self.architecture != "mixtral" and self.sliding_window:
            raise ValueError("sliding_window is for the architecture mixtral; set it to null")
        return self


class Phase(Section):
    """The mixture from a step on, or once a fraction of the run is done."""

    from_step: Count | None = None
    from_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    mixture: _Mixture

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if (self.from_step is None) == (self.from_fraction is None):
            raise ValueError("a phase needs either from_step or from_fraction")
        return self

    def first_step(self, steps: int) -> int:
        return self.from_step or round((self.from_fraction or 0) * steps) + 1


class Data(Section):
    """The mixture of domains, its later phases, and the vocabulary size for raw files."""

    mixture: _Mixture = {}
    repeat: _Mixture = {}  # multiplies a domain's weight, in every phase
    phases: list[Phase] = []
    general_share: Annotated[float, Field(ge=0, le=0.9)] = 0  # of `unlabelled`, where added experts match their parent
    epochs: Positive = 4  # the most that a recipe's length reads the text
    vocab_size: Annotated[int, Field(ge=257, le=MAX_VOCABULARY)] = 32_768

    @field_validator("phases")
    @classmethod
    def _start_apart(cls, phases: list[Phase]) -> list[Phase]:
        if len({(phase.from_step, phase.from_fraction) for phase in phases}) < len(phases):
            raise ValueError("two phases start at the same point; merge them")
        return phases


class Ramp(Section):
    """A size that grows linearly from `start` at step 1 to its full value after `steps` steps."""

    start: Count
    steps: Count


class Batch(Section):
    """The global batch, the sequence length and the micro-batch, in tokens."""

    tokens: Count = 4096
    seq_len: Annotated[int, Field(ge=2)] = 256
    micro_tokens: Count | Auto = "auto"
    adaptive: bool = True
    tokens_warmup: Ramp | None = None
    seq_len_warmup: Ramp | None = None

    @model_validator(mode="after")
    def _a_chunk_fits(self) -> Self:
        if self.tokens > _MAX_BATCH_TOKENS:
            raise ValueError(
                f"tokens ({self.tokens:,}) is over the limit of {_MAX_BATCH_TOKENS:,}; it is the size of one step, "
                "and nexa.steps sets the run's length"
            )
        budgets = {"tokens": self.tokens, "micro_tokens": self.micro_tokens}
        if self.tokens_warmup:
            budgets["tokens_warmup.start"] = self.tokens_warmup.start
        for name, budget in budgets.items():
            if isinstance(budget, int) and budget < self.seq_len:
                raise ValueError(f"{name} ({budget}) cannot hold a chunk of seq_len ({self.seq_len}); raise it")
        for name, ramp in (("tokens", self.tokens_warmup), ("seq_len", self.seq_len_warmup)):
            if ramp and not 2 <= ramp.start <= getattr(self, name):
                raise ValueError(f"{name}_warmup.start must be between 2 and {name} ({getattr(self, name)})")
        return self


class Roles(Section):
    """A multiplier for each role that a parameter can have. `model/roles.py` says which has which."""

    embedding: Weight = 1.0
    head: Weight = 1.0
    hidden: Weight = 1.0
    output: Weight = 1.0
    router: Weight = 1.0
    gain: Weight = 1.0


class Optimizer(Section):
    """The optimizer and its peak learning rate."""

    name: Literal["adam", "adamw", "muon", "azure_sky"] = "adamw"
    base: Literal["adamw", "muon"] = "adamw"  # of azure_sky
    lr: Positive = 1e-3
    rates: Roles = Roles()
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: Weight | Auto = "auto"
    momentum: Beta = 0.95
    muon_scale: Positive = 0.2
    temperature: Weight = 0.3
    noise: Literal["weights", "router", "update"] = "weights"
    explore_steps: Count | Auto = "auto"
    external: str = ""  # written by Trainer, when it is given an optimizer

    @property
    def label(self) -> str:
        return self.external.partition("(")[0] or self.name

    @property
    def uses_muon(self) -> bool:
        return not self.external and (self.base if self.name == "azure_sky" else self.name) == "muon"

    @property
    def decay(self) -> float:
        """The weight decay, with "auto" resolved."""
        # Plain Adam adds decay to the gradient, where 0.1 would swamp it.
        if self.weight_decay == "auto":
            return 0.0 if self.name == "adam" else 0.1
        return self.weight_decay


class Schedule(Section):
    """The learning-rate schedule."""

    name: Literal["cosine", "linear", "wsd"] = "cosine"
    warmup_steps: Whole | Auto = "auto"
    min_warmup_steps: Whole = 0  # of "auto"
    min_lr_ratio: Fraction = 0.1
    decay_fraction: Fraction = 0.2
    decay_steps: Count | None = None  # in place of decay_fraction

    @model_validator(mode="after")
    def _decay_steps_go_with_wsd(self) -> Self:
        if self.decay_steps and self.name != "wsd":
            raise ValueError(f"decay_steps is for wsd, not {self.name}; set name to wsd, or decay_steps to null")
        return self


class Routing(Section):
    """The router's auxiliary losses, and which experts belong to which domain."""

    balance_weight: Weight = 0.03
    z_weight: Weight = 0.001
    domain_weight: Weight = 0.06
    general_experts: Whole | Auto = "auto"
    experts: dict[str, list[Whole]] = {}

    @field_validator("experts")
    @classmethod
    def _one_spelling(cls, experts: dict[str, list[int]]) -> dict[str, list[int]]:
        return {domain_name(name): sorted(set(own)) for name, own in experts.items()}


class Checkpoint(Section):
    """When to save, and which checkpoints to keep."""

    every: Whole = 1000
    minutes: Threshold = 30
    keep: Count = 3
    milestone_every: Whole = 0
    keep_best: bool = True


class Evaluation(Section):
    """When to measure validation loss, on how much text, and which benchmarks to score then."""

    every: Whole = 500
    tokens_per_domain: Count = 65_536
    max_tokens: Count = 2**21  # over all domains
    benchmarks: list[str] = []

    def sample_tokens(self, domains: int) -> int:
        """The tokens to take of each domain."""
        return max(1, min(self.tokens_per_domain, self.max_tokens // max(1, domains)))

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _from_any_folder(cls, files: Any) -> Any:
        listed = [files] if isinstance(files, str) else files
        if not isinstance(listed, list):
            return listed
        return [os.path.abspath(os.path.expanduser(file)) if isinstance(file, str) else file for file in listed]


class Guard(Section):
    """When to skip a step, give up on a run, or call it hung."""

    loss_spike: Threshold = 1.5
    grad_spike: Threshold = 10
    grad_spike_after: Whole | Auto = 0
    max_skips: Count = 20
    max_rollbacks: Whole = 0
    hang_seconds: Annotated[float, Field(gt=0, le=1e9)] = 900

    @property
    def collective_timeout_seconds(self) -> float:
        """Long enough for the watchdog, which names the hung rank, to come first."""
        return 2 * self.hang_seconds + 60


class Kernels(Section):
    """A kernel to take without timing the others. The start-up check still replaces one that fails."""

    attention: Literal["auto", "flash4", "flash3", "flash2", "varlen", "flex", "blocked", "sdpa"] = "auto"
    experts: Literal["auto", "fused", "grouped_mm", "triton", "loop"] = "auto"
    fusion: Literal["auto", "blocks", "elementwise"] = "auto"


class Nexa(Section):
    """Every setting that is not DeepSpeed's."""

    steps: Annotated[int, Field(gt=0, le=10**12)] = 300
    seed: Annotated[int, Field(ge=0, lt=2**256)] = 0
    recipe_version: Literal[1, 2] = 1  # of the shipped config that this one comes from
    model: Model = Model()
    init: Roles = Roles()
    reference_width: Count | None = None
    data: Data = Data()
    batch: Batch = Batch()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    routing: Routing = Routing()
    extra_losses: list[str] = []  # written by Trainer, when it is given any
    checkpoint: Checkpoint = Checkpoint()
    eval: Evaluation = Evaluation()
    guard: Guard = Guard()
    activation_checkpointing: bool | Literal["selective"] = False
    sequence_parallel: Count = 1
    compile: bool | Auto = "auto"
    kernels: Kernels = Kernels()
    time_limit_minutes: Threshold = 0
    profile_steps: list[Count] = []

    @field_validator("activation_checkpointing", mode="before")
    @classmethod
    def _named_levels(cls, value: Any) -> Any:
        return {"none": False, "full": True}.get(value, value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        model, routing = self.model, self.routing
        if self.batch.seq_len > model.max_position_embeddings:
            raise ValueError(
                f"batch.seq_len ({self.batch.seq_len}) exceeds the model's context; "
                f"raise nexa.model.max_position_embeddings ({model.max_position_embeddings}) to match"
            )
        if self.batch.seq_len > model.longest_chunk:
            raise ValueError(
                f"batch.seq_len ({self.batch.seq_len}) exceeds the positions that the model has; "
                f"set nexa.batch.seq_len to {model.position_limit} or less"
            )
        if self.data.general_share and not model.added:
            raise ValueError("data.general_share is for added experts; set it to 0, or use nexa.data.mixture")
        if self.data.general_share and self.sequence_parallel > 1:
            raise ValueError("the chunks of a run with data.general_share are not split; set sequence_parallel to 1")
        if model.num_key_value_heads % self.sequence_parallel:
            raise ValueError(f"sequence_parallel must divide model.num_key_value_heads ({model.num_key_value_heads})")
        if routing.general_experts != "auto" and routing.general_experts >= model.num_experts:
            raise ValueError(f"routing.general_experts must be below model.num_experts ({model.num_experts})")
        if self.guard.max_rollbacks and not self.checkpoint.every:
            raise ValueError("guard.max_rollbacks needs checkpoints at fixed steps; set nexa.checkpoint.every")
        if not self.init.output and not (self.init.hidden and self.optimizer.rates.output):
            raise ValueError(
                "no layer could learn: with init.output at 0, init.hidden and optimizer.rates.output must be above 0; "
                "raise those, or set nexa.init.output=1"
            )
        for domain, experts in routing.experts.items():
            if not experts or experts[-1] >= model.num_experts:
                raise ValueError(f"routing.experts.{domain} must list experts from 0 to {model.num_experts - 1}")
        return self
