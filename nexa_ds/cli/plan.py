import json
from pathlib import Path
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Json, Overrides


def _this_cpu_has_bf16() -> bool:
    import torch

    from nexa_ds.engine.precision import has_fast_bf16

    return has_fast_bf16(torch.device("cpu"))


def command(
    config: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="As for pretrain.  [default: tiny, or upcycle]")
    ] = None,
    gpus: Annotated[int, Option(min=1, help="Total number of GPUs.")] = 1,
    gpu_memory: Annotated[float, Option(min=0.1, metavar="GIB", help="Memory per GPU.")] = 80,
    gpus_per_node: Annotated[int, Option(min=1, help="GPUs that share fast links.")] = 8,
    cpu: Annotated[bool, Option("--cpu", help="The devices are CPU ranks, on processors like this one.")] = False,
    as_is: Annotated[bool, Option("--as-is", help="Estimate the config's own layout, and recommend none.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    init_from: Annotated[
        Path | None, Option(metavar="RUN_OR_MODEL", help="Plan a run that starts from this model.")
    ] = None,
) -> None:
    """Estimate memory and communication, and recommend a parallel layout.

    Example: nexa plan --config ultramax --gpus 16 --gpu-memory 80
    """
    from nexa_ds.model.sizes import model_sizes
    from nexa_ds.planning.layout import Cluster, assess, recommend
    from nexa_ds.planning.memory import vocabulary
    from nexa_ds.session.init_source import _new_config, _Source
    from nexa_ds.telemetry.terminal import print_table, quiet_libraries

    quiet_libraries()
    loaded = _new_config(config, overrides or (), _Source.at(init_from.expanduser()) if init_from else None)
    device = "cpu" if cpu else "cuda"
    width = 4 if loaded.precision(device, fast_bf16=not cpu or _this_cpu_has_bf16()) == "fp32" else 2
    cluster = Cluster(gpus, gpu_memory * 2**30, gpus_per_node, device, width)
    if as_is:
        loaded.check_ranks(gpus)
    plan = (assess if as_is else recommend)(loaded, cluster)
    memory, sizes = plan.memory, model_sizes(loaded.nexa.model, vocabulary(loaded))
    if as_json:
        totals = {"parameters": sizes.total, "active_parameters": sizes.active, "fits": plan.fits, "flags": plan.flags}
        estimates = {"peak_bytes": plan.peak_bytes, "host_bytes": memory.offloaded, "sent_bytes": plan.traffic}
        print(json.dumps(totals | {"micro_tokens": plan.micro_tokens, "estimates": estimates}))
        return
    parts = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "runtime": memory.runtime,
    }
    parts[f"activations and buffers ({plan.micro_tokens:,} tokens a micro-batch)"] = plan.peak_bytes - sum(
        parts.values()
    )
    parts["peak memory"] = plan.peak_bytes
    others = {"offloaded to the host": memory.offloaded} | {
        f"sent in a step: {name}": size for name, size in plan.traffic.items()
    }
    print(
        f"{init_from or config or 'tiny'}: {sizes.total / 1e6:,.0f}M parameters, {sizes.active / 1e6:,.0f}M active, "
        f"on {gpus} x {gpu_memory:g} GiB\n"
    )
    print_table(
        ["Estimates for each device", "GiB"], [(name, f"{size / 2**30:.2f}") for name, size in (parts | others).items()]
    )
    if not plan.fits:
        print("\nThis is estimated not to fit. Use more devices, or a shorter nexa.batch.seq_len.")
    print(f"\n{'Layout' if as_is else 'Recommended' if plan.fits else 'Leanest layout'}:\n  {plan.flags}")
