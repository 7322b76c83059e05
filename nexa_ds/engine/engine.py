"""The model and optimizer inside DeepSpeed's engine."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Protocol

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import cache_dir  # noqa: PLC2701

from nexa_ds.batching.packing import MicroBatch
from nexa_ds.cluster.precision import DTYPES
from nexa_ds.config import RunConfig
from nexa_ds.engine import ranges
from nexa_ds.engine.clock import Clock
from nexa_ds.engine.gradients import accumulate_in_fp32, spare_gradient_copies, take_norms_in_cache
from nexa_ds.engine.kernel_choice import KernelChoice
from nexa_ds.engine.moe import adapt_layers
from nexa_ds.engine.settings import GROUP_ELEMENTS, deepspeed_settings
from nexa_ds.engine.ulysses import across_ranks
from nexa_ds.errors import InputError
from nexa_ds.model import kernels
from nexa_ds.model.added import freeze_parent
from nexa_ds.model.attention import attention_named
from nexa_ds.model.blocks import CompiledBlocks
from nexa_ds.model.build import model_of
from nexa_ds.model.objective import Objective, TokenOutputs, TokenSums
from nexa_ds.model.routing import TERMS
from nexa_ds.model.spec import parameter_shapes, routing_shape, stored_shapes
from nexa_ds.optim.azure_sky import AzureSky
from nexa_ds.optim.build import build_optimizer, parameter_groups
from nexa_ds.optim.external import ExternalOptimizer
from nexa_ds.optim.muon import ShardedMatrices

MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Source(Protocol):
    """Where weights or optimizer state come from: a checkpoint, an export or the initialiser."""

    def read_into(self, name: str, start: int, out: Tensor) -> None: ...


class Engine:
    """Wraps DeepSpeed for gradient accumulation, optimizer steps, evaluation, and access to the sharded state.

    `config` has its vocabulary size filled in, and `owned` says which experts belong to which domain. `choice` is the
    result of the start-up check.
    `optimizer` and `extra_losses` are a Trainer's, and `general_domain` is for `Objective`.
    """

    def __init__(
        self,
        config: RunConfig,
        precision: str,
        device: torch.device,
        end_id: int,
        owned: Tensor,
        choice: KernelChoice,
        optimizer: ExternalOptimizer | None = None,
        extra_losses: Mapping[str, Callable[[TokenOutputs], Tensor]] | None = None,
        general_domain: int | None = None,
    ) -> None:
        nexa, self.device, self.clock = config.nexa, device, Clock(device)
        self._config, self._domains = config, len(owned) - 1
        self._experts = routing_shape(nexa.model)[1]
        self._external, self._state_names = optimizer, optimizer.state_names if optimizer else MOMENTS
        self._terms = len(TERMS) + len(extra_losses or {})
        self.kernels, self.kernel_seconds = choice.outcome.kernels, choice.outcome.seconds
        self.attention = attention_named(self.kernels.attention, nexa.batch.seq_len)
        self.compiled = self.kernels.fusion != "off"
        self._blocks = CompiledBlocks(nexa.sequence_parallel) if self.kernels.fusion == "blocks" else None
        self._uncompiled_because, self._failures_before = choice.uncompiled_because, kernels.compile_failures()
        self._failed_to_compile: dict[str, str] = {}  # PyTorch remembers only its latest compilations
        self._approved: bool | None = None  # whether the update in progress may be applied
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute to build, and it leaks /dev/shm
        deepspeed.init_distributed(dist_backend=dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        bind = self.attention.bind
        if nexa.sequence_parallel > 1:
            bind = across_ranks(bind, nexa.sequence_parallel)
        model = model_of(nexa.model, DTYPES[precision], str(device) if nexa.model.added else "cpu", end_id)
        if nexa.model.added:
            freeze_parent(model)
        packed = bind if nexa.model.packed else None
        self.objective = Objective(model, packed, owned.to(device), extra_losses, general_domain)
        settings = deepspeed_settings(config, precision, device.type, dist.get_world_size())
        if device.type == "cuda" and settings["zero_optimization"]["overlap_comm"]:
            self.clock.most_backward_to_forward = 3.0 if nexa.activation_checkpointing else 2.0
        self.deepspeed, *_ = deepspeed.initialize(
            model=self.objective,
            optimizer=self._build_optimizer,  # a callable, as the experts' parameters are replaced first
            config=settings,
        )
        adapt_layers(self.objective, nexa.activation_checkpointing, self.kernels.experts, self._blocks)
        if self.compiled:
            kernels.fuse_norms_and_rotation(self.objective.parts.decoder)
        self.clock.time_collectives()
        self._extend_timeouts()
        self.shapes = stored_shapes(nexa.model)
        # Stored, but never trained, such as a router's correction bias. Every rank holds them whole.
        self._buffers = {name: buffer for name, buffer in self.objective.named_buffers() if name in self.shapes}
        self._ranges = ranges.owned_ranges(self.deepspeed)
        self._optimizer = self.deepspeed.basic_optimizer
        self._take_over_optimizer(torch.bfloat16 if precision == "bf16" else torch.float32)
        if config.zero_optimization.stage == 1 and precision != "fp32":
            accumulate_in_fp32(self.deepspeed.optimizer)
        if device.type == "cpu":
            take_norms_in_cache(self.deepspeed.optimizer)
        if config.zero_optimization.stage < 3 and config.zero_optimization.offload_optimizer.device != "cpu":
            spare_gradient_copies(self.deepspeed.optimizer, dist.get_world_size())

    @property
    def compilation(self) -> str:
        """What is compiled. A function that fails to compile at a new size runs uncompiled from then on."""
        if not self.compiled:
            return f"off: {self._uncompiled_because}"
        self._failed_to_compile |= {name: why for _, name, why in kernels.compile_failures() - self._failures_before}
        if failed := sorted(self._failed_to_compile):
            return (
                f"in part: {', '.join(failed)} failed to compile, and ran uncompiled. Only speed changes. The cause: "
                f"{self._failed_to_compile[failed[0]]}. If that names a damaged file, delete {cache_dir()}"
            )
        return "on, whole blocks" if self._blocks else "on"

    def padded_length(self, tokens: int) -> int:
        """The length to pad a micro-batch to, so that it finds a block that is already compiled."""
        return self._blocks.padded_length(tokens) if self._blocks else tokens

    def accumulate(self, batches: Iterable[MicroBatch], load: Tensor, weights: Tensor) -> TokenSums:
        """Forward and backward over this rank's micro-batches. Returns the sums over all ranks."""
        load = load.to(self.device, torch.float32)
        weights = (weights * dist.get_world_size()).to(self.device, torch.float32)  # ZeRO averages over ranks
        parts = []
        with kernels.compiled_kernels(self.compiled):
            for batch in batches:
                with self.clock.phase("compute"):
                    loss, sums = self.deepspeed(batch, load, weights)
                with self.clock.phase("backward"):
                    self.deepspeed.backward(loss, scale_wrt_gas=False)
                parts.append(sums)
        total = torch.stack(parts).sum(0)
        with self.clock.phase("communication"):
            dist.all_reduce(total)
        return TokenSums.unflatten(total.cpu(), self._domains, self._experts, self._terms)

    def update(self, number: int, lr: float, approve: Callable[[float], bool]) -> float:
        """Reduce, clip and, if `approve` accepts the gradient's norm, apply update `number`. Returns the norm."""
        for group in self._optimizer.param_groups:
            group.update(lr=lr * group["rate"], update=number)
        scale = self.loss_scale
        self._approve, self._approved = approve, None
        with self.clock.phase("optimizer"):
            self.deepspeed.step()
        if self._approved is False:
            self.loss_scale = scale
        return math.inf if self._approved is None else self._grad_norm()  # None: ZeRO found an overflow itself

    @torch.no_grad()
    def evaluate(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Run the forward pass alone. Returns each token's loss, and its experts as [layers, tokens, used]."""
        self.deepspeed.eval()
        losses, chosen = self.deepspeed(batch)
        self.deepspeed.train()
        self.clock.collect()
        return losses.cpu(), chosen.cpu()

    def owned(self, kinds: Iterable[str] | None = None) -> Iterator[tuple[str, str, int, Tensor]]:
        """Yield (kind, parameter, start, values) for this rank's shard of the weights and optimizer state, as views."""
        for kind in ("weight", *self._state_names) if kinds is None else kinds:
            yield from self._shard(kind)
            if kind == "weight" and not dist.get_rank():
                yield from ((kind, name, 0, buffer.view(-1)) for name, buffer in self._buffers.items())

    def _shard(self, kind: str) -> Iterator[tuple[str, str, int, Tensor]]:
        for name, start, length, partition, offset in self._ranges:
            flat = partition.data if kind == "weight" else self._optimizer.state[partition].get(kind)
            if flat is not None:  # Muon keeps no second moment
                yield kind, name, start, flat[offset : offset + length]

    def load(self, sources: dict[str, Source], updates: int) -> None:
        """Fill each kind of state from its source. Optimizer state stays 0 where none is given."""
        if self._external and updates and set(sources) != {"weight", *self._state_names}:
            raise InputError(
                f"The checkpoint holds {sorted(sources)}, but this optimizer keeps {list(self._state_names)} beside "
                "each weight. Resume with the same optimizer, or start a new run with --init-from."
            )
        for kind, source in sources.items():
            for _, name, start, values in self._shard(kind):
                source.read_into(name, start, values)
        for name, buffer in self._buffers.items():
            sources["weight"].read_into(name, 0, buffer.view(-1))
        for partition in ranges.partitions(self.deepspeed):
            self._optimizer.state[partition]["step"].fill_(updates)
        ranges.refresh_working_weights(self.deepspeed)
        self.clock.collect()

    def load_parent(self, parent: Source) -> None:
        """Fill the frozen weights, which no checkpoint holds."""
        names = parameter_shapes(self._config.nexa.model).keys() - self.shapes.keys()
        for name, buffer in self.objective.named_buffers():
            if name in names:
                parent.read_into(name, 0, buffer.view(-1))

    @property
    def loss_scale(self) -> dict[str, float]:
        """The state of dynamic fp16 scaling; empty without it."""
        scaler = self.deepspeed.optimizer.loss_scaler
        return {field: getattr(scaler, field) for field in _SCALER_FIELDS} if scaler.dynamic else {}

    @loss_scale.setter
    def loss_scale(self, state: dict[str, float]) -> None:
        if self.loss_scale:
            vars(self.deepspeed.optimizer.loss_scaler).update(state)

    def _grad_norm(self) -> float:
        norm = float(self.deepspeed.optimizer._global_grad_norm)
        return norm if norm >= 0 else math.inf  # DeepSpeed writes -1 for a norm that is not finite

    def _build_optimizer(self, _: Any) -> torch.optim.Optimizer:
        settings, external = self._config.nexa.optimizer, self._external
        decay = external.weight_decay if external and settings.weight_decay == "auto" else settings.decay
        groups = parameter_groups(self.objective.named_parameters(), self._config.nexa, decay)
        groups = split_params_into_different_moe_groups_for_optimizer(groups, GROUP_ELEMENTS[self.device.type])
        groups = [group for group in groups if group["params"]]
        return external.build(groups, lr=settings.lr) if external else build_optimizer(groups, self._config.nexa)

    def _take_over_optimizer(self, muon_dtype: torch.dtype) -> None:
        """Create the optimizer's state for ZeRO's partitions, and make its step wait for `update`'s approval."""
        self.deepspeed.optimizer.optimizer = self._optimizer  # ZeRO replaces an Adagrad with a copy
        for partition, group in ranges.with_groups(self.deepspeed):
            spans, is_muon = [span for span in self._ranges if span.partition is partition], group.get("base") == "muon"
            moments = {kind: torch.zeros_like(partition) for kind in (MOMENTS[:1] if is_muon else self._state_names)}
            self._optimizer.state[partition] = {"step": torch.zeros((), device=partition.device), **moments}
            if isinstance(self._optimizer, AzureSky):
                self._optimizer.spans[partition] = spans
            if is_muon:
                held = ranges.on_every_rank(spans)
                matrices = ShardedMatrices(held, self.shapes, dist.get_rank(), self.device, muon_dtype)
                self._optimizer.matrices[partition] = matrices
        self.deepspeed.optimizer.loss_scaler.raise_error_at_min_scale = False  # the guard stops the job instead
        apply = self._optimizer.step

        def step_if_approved() -> None:
            if self._approved is None:  # ZeRO calls step() once a group
                self._approved = self._approve(self._grad_norm())
            if self._approved:
                apply()

        self._optimizer.step = step_if_approved

    def free(self) -> None:
        """Remove DeepSpeed's hooks, which would keep the model alive."""
        self.deepspeed.destroy()
        vars(self).clear()

    def _extend_timeouts(self) -> None:
        """Set the timeout of DeepSpeed's process groups, which ignore the job's."""
        timeout = timedelta(seconds=self._config.nexa.guard.collective_timeout_seconds)
        for group in list(dist.distributed_c10d._world.pg_map):
            if not group.group_desc.startswith("nexa"):
                dist.distributed_c10d._set_pg_timeout(timeout, group)
