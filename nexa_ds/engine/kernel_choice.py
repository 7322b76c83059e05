"""Which kernels a run may use on this device, and which of them the start-up check then takes."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from nexa_ds.cluster.precision import DTYPES
from nexa_ds.config import RunConfig
from nexa_ds.engine.kernel_check import Choices, Outcome, check_kernels
from nexa_ds.engine.kernel_trial import KernelSet
from nexa_ds.model.attention import attention_choices
from nexa_ds.model.families import is_tested
from nexa_ds.model.kernels import missing_build_tools
from nexa_ds.model.spec import blocks_pay_in_fp32, has_expert_matrices, pays_to_compile


class KernelChoice(NamedTuple):
    """The start-up check's outcome, why nothing is compiled (if so), and a notice for each kernel that failed."""

    outcome: Outcome
    uncompiled_because: str
    notices: list[str]


def choose_kernels(config: RunConfig, precision: str, device: torch.device, **options: Any) -> KernelChoice:
    """Time the candidates, unless the run is short or must repeat exactly. `options` are for `check_kernels`."""
    nexa, (choices, obstacle) = config.nexa, kernel_choices(config, precision, device)
    is_timed = nexa.batch.adaptive and pays_to_compile(nexa)
    given = dict(nexa.kernels) | ({} if nexa.compile == "auto" else {"fusion": nexa.compile})
    timed = [slot for slot in choices if is_timed and given[slot] == "auto"]
    outcome, notices = check_kernels(choices, timed, nexa, precision, device, **options), []
    for slot, name, problem in outcome.failures:
        taken = getattr(outcome.kernels, slot)
        skip = "nexa.compile=false" if taken == "off" else f"nexa.kernels.{slot}={taken}"
        remedy = f"To skip this attempt, set {skip}."
        if name == given[slot]:
            remedy = f"It may not be for this device or precision. For one that is, set nexa.kernels.{slot}=auto."
        notices.append(
            f"The {slot} kernel {name} failed the start-up check, so {taken} takes its place: {problem}. "
            f"The results change only by rounding. {remedy}"
        )
    if outcome.kernels.fusion == "off" and not obstacle:
        obstacle = "it was timed, and is no faster" if outcome.seconds.get("fusion") else "it failed the start-up check"
    return KernelChoice(outcome, obstacle, notices)


def kernel_choices(config: RunConfig, precision: str, device: torch.device) -> tuple[Choices, str]:
    """The candidates, and why nothing is compiled."""
    nexa, missing = config.nexa, missing_build_tools(device)
    if not is_tested(nexa.model):
        return {slot: [name] for slot, name in KernelSet()._asdict().items()}, "Nexa has not tested this family"
    obstacle = missing
    if nexa.compile is False:
        obstacle = "nexa.compile is false"
    elif nexa.compile == nexa.kernels.fusion == "auto" and not pays_to_compile(nexa):
        obstacle = "the run is too short for it to pay off"
    attention = attention_choices(device, DTYPES[precision], blocks_pay_in_fp32(nexa))
    if obstacle or nexa.model.sliding_window:
        attention = [name for name in attention if name != "flex"]
    choices = {
        "attention": attention,
        "experts": _experts_choices(config, precision, device, can_build=not missing),
        "fusion": ["blocks", "elementwise", "off"] if device.type == "cuda" else ["elementwise", "off"],
    }
    for slot, names in choices.items():
        if (wanted := getattr(nexa.kernels, slot)) != "auto":
            choices[slot] = names[names.index(wanted) :] if wanted in names else [wanted, *names]
    if not has_expert_matrices(nexa.model):
        choices["experts"] = ["loop"]
    # ZeRO-3's hooks gather weights in the middle of a block, and only Nexa's own blocks are known to split in halves.
    if config.zero_optimization.stage == 3 or (nexa.model.hf_config and nexa.activation_checkpointing == "selective"):
        choices["fusion"] = [name for name in choices["fusion"] if name != "blocks"]
    return choices | ({"fusion": ["off"]} if obstacle else {}), obstacle


def _experts_choices(config: RunConfig, precision: str, device: torch.device, can_build: bool) -> list[str]:
    settings = config.expert_parallel
    if device.type != "cuda" or not settings.use_grouped_mm:
        return ["loop"]
    generation = torch.cuda.get_device_capability(device)[0]
    # Before Ampere, Triton uses no tensor cores.
    has_triton = can_build and generation >= 8 and not settings.disable_triton_grouped_mm and find_spec("triton")
    usable = {
        "fused": has_triton and precision != "fp32",
        # Anywhere else PyTorch's grouped matmul is a loop that waits for the device.
        "grouped_mm": precision == "bf16" and generation in (9, 10),
        "triton": has_triton,
    }
    return [*filter(usable.get, usable), "loop"]
