"""The start-up check's own process: for each key of `nexa.kernels`, test the candidates, and time those that agree."""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from nexa_ds.cluster.environment import keep_freed_pages
from nexa_ds.cluster.precision import DTYPES
from nexa_ds.config.nexa_section import Model
from nexa_ds.engine.kernel_trial import (
    TOLERANCE,
    KernelSet,
    first_line,
    micro_batch,
    random_model,
    run_trial,
    with_kernels,
)
from nexa_ds.model.attention import attention_named
from nexa_ds.model.blocks import CompiledBlocks
from nexa_ds.model.kernels import compiled_kernels

PROGRESS = "PROGRESS "  # begins each line that the process prints for its parent
_FEWEST_TURNS, _MOST_TURNS, _ENOUGH_SECONDS = 2, 20, 3
_MARGIN = 1.03  # by which a candidate must beat those before it, so that noise seldom decides
_Report = Callable[..., None]


def run_race(case: dict[str, Any], report: _Report) -> None:
    """Settle one key after another, each beside the winners so far.

    It reports `trying` before each use of a kernel, so that a crash has a culprit. It ends with the `kernels` and their
    `seconds`, or at the first `problem`, after which a GPU's context may be corrupt.
    """
    chosen, seconds = KernelSet(), {}
    try:
        for slot, listed in case["choices"].items():
            names = listed if slot in case["timed"] else listed[:1]
            rivals = {name: chosen._replace(**{slot: name}) for name in names}
            for name, kernels in rivals.items():
                report(trying=(slot, name))
                if kernels != chosen and (problem := run_trial(case | {"kernels": kernels._asdict()})):
                    report(problem=problem)
                    return
            if len(rivals) > 1:
                seconds[slot] = _timed(slot, rivals, case, report)
            chosen = rivals[fastest(seconds[slot]) if slot in seconds else names[0]]
    except Exception as error:  # an untested kernel may raise anything, and that fails it
        report(problem=first_line(error))
        return
    report(kernels=chosen._asdict(), seconds=seconds)


def fastest(seconds: dict[str, float]) -> str:
    """The first that is within the margin of the best."""
    return next(name for name, own in seconds.items() if own <= _MARGIN * min(seconds.values()))


def _timed(slot: str, rivals: dict[str, KernelSet], case: dict[str, Any], report: _Report) -> dict[str, float]:
    """Each one's best time, taking turns. Other code may run at this size, so the gradients are compared again."""
    model = random_model(Model(**case["model"]), torch.device(case["device"]), DTYPES[case["precision"]])
    passes, expected = {}, None
    for name in reversed(rivals):  # the plainest first
        report(trying=(slot, name))
        passes[name] = _layer_pass(model, rivals[name], case)
        norms = passes[name]()
        expected = norms if expected is None else expected
        error = float(((norms - expected).abs() / (expected + 1e-3 * expected.max())).max())
        if not error <= TOLERANCE[case["precision"]]:
            raise ArithmeticError(f"at the run's size, a gradient's norm is off by {error:.0%}")
    best, first = dict.fromkeys(rivals, math.inf), time.perf_counter()
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.perf_counter() - first > _ENOUGH_SECONDS:
            break
        for name, run in passes.items():
            report(trying=(slot, name))
            started = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def _layer_pass(shared: Any, kernels: KernelSet, case: dict[str, Any]) -> Callable[[], Tensor]:
    """Forward and backward through one layer and its share of the head. It returns each gradient's norm."""
    model = deepcopy(shared, {id(param): param for param in shared.parameters()})
    blocks, lengths = CompiledBlocks() if kernels.fusion == "blocks" else None, case["lengths"]
    objective = with_kernels(model, kernels, max(lengths), blocks, case["recompute"])
    batch = micro_batch(lengths, Model(**case["model"]), model.device, blocks)
    share = slice(0, sum(lengths), case["layers"])

    def run() -> Tensor:
        attention_named(kernels.attention)  # which FlashAttention PyTorch calls is a setting of the process
        with compiled_kernels(kernels.fusion != "off", strict=True):
            hidden = objective.hidden_states(batch)
            loss, _ = objective.parts.head(hidden[share].contiguous(), batch.labels[share].contiguous())
            loss = loss + hidden[:, 0].float().sum()  # every token counts, so that a tie between experts hardly does
            gradients = torch.autograd.grad(loss / len(hidden) ** 0.5, list(objective.parameters()))
        # A CPU sums a long vector with a large error, so rows come first.
        return torch.stack([one.norm(dim=-1, dtype=torch.float32).norm() for one in gradients]).cpu()

    return run


def _print_progress(**news: Any) -> None:
    print(f"\n{PROGRESS}{json.dumps(news)}", flush=True)


def _follow_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # with any compiler that it has started


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    wanted = json.loads(sys.argv[1])
    if wanted["device"].startswith("cuda"):
        torch.cuda.set_device(wanted["device"])
    else:
        keep_freed_pages()  # as a run does, or page faults would count against a kernel with large buffers
    float(torch.zeros((), device=wanted["device"]))
    run_race(wanted, _print_progress)
    os._exit(0)
