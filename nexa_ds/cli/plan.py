import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nexa_ds.cli.options import Json, MoreData, Overrides, all_data
from nexa_ds.errors import InputError

if TYPE_CHECKING:
    from nexa_ds.planning.layout import Plan


def _this_cpu_has_bf16() -> bool:
    import torch

    from nexa_ds.cluster.precision import has_fast_bf16

    return has_fast_bf16(torch.device("cpu"))


def command(
    config: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="As for pretrain.  [default: tiny, add-experts or upcycle]")
    ] = None,
    gpus: Annotated[int | None, Option(min=1, max=2**20, help="Total number of GPUs.  [default: 1]")] = None,
    gpu_memory: Annotated[
        float | None, Option(min=0.1, max=2**20, metavar="GIB", help="Memory per GPU.  [default: that of --gpu]")
    ] = None,
    gpus_per_node: Annotated[int, Option(min=1, max=2**10, help="GPUs that share fast links.")] = 8,
    cpu: Annotated[bool, Option("--cpu", help="The devices are CPU ranks, on processors like this one.")] = False,
    as_is: Annotated[bool, Option("--as-is", help="Estimate the config's own layout, and recommend none.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    init_from: Annotated[
        Path | None, Option(metavar="RUN_OR_MODEL", help="Plan a run that starts from this model.")
    ] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Such as A100-80GB, L40S or RTX4090.  [default: H100]")
    ] = None,
    mfu: Annotated[float | None, Option(help="The share of the GPU's peak rate to assume.  [default: 0.25]")] = None,
    from_run: Annotated[
        Path | None, Option(metavar="RUN", help="Take the speed, and by default the settings, of this run.")
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="The length of the schedule.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="CORPUS_OR_FILES", help="Count epochs, and suggest a size for this text.")
    ] = None,
    more_data: MoreData = None,
) -> None:
    """Estimate a run's hours, memory, disk space and epochs, and recommend a parallel layout.

    Example: nexa plan --config cot --gpus 8 --gpu A100-80GB --data corpora/papers
    """
    import psutil

    from nexa_ds.arguments import check_number
    from nexa_ds.checkpoint.store import accepted_record
    from nexa_ds.cluster.datasheets import gpu_named
    from nexa_ds.config import parse_config
    from nexa_ds.model.spec import model_sizes
    from nexa_ds.planning.cost import ASSUMED_MFU, cost_report, data_report, measure_run
    from nexa_ds.planning.layout import Cluster, assess, recommend
    from nexa_ds.planning.memory import HOST_RUNTIME_BYTES, vocabulary
    from nexa_ds.run.recipe import InitSource, keys_to_fit, new_config, recipe_for
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    check_number("--gpu-memory", gpu_memory, 0.1)
    if (from_run or cpu) and (gpu or mfu is not None):
        raise InputError("--gpu and --mfu assume a GPU's speed, so they cannot go with --cpu or --from-run.")
    texts, card, source = all_data(data, more_data), gpu_named(gpu or "H100"), init_from and init_from.expanduser()
    measured, settings = measure_run(from_run) if from_run else None, list(overrides or ())
    if steps:
        settings.append(f"nexa.steps={steps}")
    open_keys: list[str]
    if measured and not config and not source:
        loaded = parse_config(measured.config.model_dump(), settings, f"{from_run}/config.json")
        open_keys = []
    else:
        parent = InitSource.at(source) if source else None
        config = recipe_for(config, texts, parent, settings)
        open_keys = keys_to_fit(config, settings, parent)
        loaded = new_config(config, settings, parent)
    report: dict[str, Any] = {}
    if texts:
        loaded, report = data_report(
            loaded, config or ("add-experts" if loaded.nexa.model.added else "upcycle"), texts, source, open_keys
        )
        if from_run and (record := accepted_record(from_run)) and len(record.lineage) > 1:
            report["warnings"].append(
                f"These epochs take the present mixture from step 1, whatever {from_run} began with."
            )
    ranks, cpu = gpus or (measured.ranks if measured else 1), cpu or bool(measured and measured.device == "cpu")
    device, gib = "cpu" if cpu else "cuda", gpu_memory or card.gib
    if measured and cpu and not gpu_memory:
        gib = round(psutil.virtual_memory().total / 2**30 / ranks, 1)
    has_bf16 = _this_cpu_has_bf16() if cpu else True
    cluster = Cluster(
        ranks, gib * 2**30, gpus_per_node, device, 4 if loaded.precision(device, has_bf16) == "fp32" else 2
    )
    if as_is:
        loaded.check_ranks(ranks)
    plan, sizes = (assess if as_is else recommend)(loaded, cluster), model_sizes(loaded.nexa.model, vocabulary(loaded))
    speed = measured or (None if cpu else (card, ASSUMED_MFU if mfu is None else mfu))
    report |= cost_report(loaded, ranks, speed, len(report.get("epochs_by_domain", ())) or 1)
    host = min(ranks, gpus_per_node) * (plan.peak_bytes if cpu else plan.memory.host)
    if source:  # the first rank loads it whole, before the first step
        from nexa_ds.hf.checks import check_bytes

        host = max(host, HOST_RUNTIME_BYTES + check_bytes(loaded.nexa.model))
    if as_json:
        totals = {
            "parameters": sizes.total,
            "trained_parameters": sizes.trained,
            "active_parameters": sizes.active,
            "fits": plan.fits,
            "flags": plan.flags,
        }
        estimates = {"peak_bytes": plan.peak_bytes, "host_bytes": host, "sent_bytes": plan.traffic}
        print(json.dumps(totals | {"micro_tokens": plan.micro_tokens, "estimates": estimates} | report))
        return
    trained = f"{sizes.trained / 1e6:,.0f}M trained, " if sizes.frozen else ""
    name = "CPU rank" if cpu else "GPU" if measured or (gpu_memory and not gpu) else card.name
    print(
        f"{init_from or config or from_run or 'tiny'}: {sizes.total / 1e6:,.0f}M parameters, "
        f"{sizes.active / 1e6:,.0f}M active, {trained}on {ranks} x {name} with {gib:g} GiB\n"
    )
    _print_cost(report, "rank" if cpu else "GPU")
    if texts:
        _print_data(report)
    elif "nexa.steps" in open_keys:
        print("A run stops sooner if that is over four epochs of its corpus. Pass --data to count them.\n")
    _print_layout(plan, host, as_is)


def _print_cost(report: dict[str, Any], device: str) -> None:
    from nexa_ds.terminal import duration

    time = "unknown"
    if hours := report["hours"]:
        time = f"{hours:,.2f} hours ({duration(3600 * hours)}), or {report['gpu_hours']:,.2f} {device} hours"
    each, space = (report[key] / 2**30 for key in ("checkpoint_bytes", "checkpoint_space_bytes"))
    print(f"Training     {report['steps']:,} steps, {report['tokens']:,} tokens")
    print(f"Checkpoints  {each:,.2f} GiB each, and up to {space:,.2f} GiB at once")
    print(f"Time         {time}\n{report['basis']}\n")


def _print_data(report: dict[str, Any]) -> None:
    from nexa_ds.terminal import print_table, printable

    rows = [*report["epochs_by_domain"].items(), (f"all {report['corpus_tokens']:,} tokens", report["epochs"])]
    print_table(["Domain", "Epochs"], [(name, f"{epochs:,.2f}") for name, epochs in rows])
    for warning in report["warnings"]:
        print(printable(warning))
    suggestion = report["suggestion"]
    print("At this mixture, the text is enough for: --config {config} --steps {steps}".format(**suggestion))
    if suggestion["open_model"]:
        print("That is too little for a useful model from nothing. Start from an open one, with --init-from MODEL.")
    print()


def _print_layout(plan: "Plan", host_bytes: float, as_is: bool) -> None:
    from nexa_ds.terminal import print_table

    memory = plan.memory
    parts = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "runtime": memory.runtime,
    }
    rest = plan.peak_bytes - sum(parts.values())
    parts |= {f"activations and buffers ({plan.micro_tokens:,} tokens a micro-batch)": rest}
    parts |= {"peak memory": plan.peak_bytes, "offloaded to the host": memory.offloaded}
    parts |= {f"sent in a step: {name}": size for name, size in plan.traffic.items()}
    print_table(["Estimates for each device", "GiB"], [(name, f"{size / 2**30:.2f}") for name, size in parts.items()])
    print(f"\nEach node needs about {host_bytes / 2**30:,.1f} GiB of host memory.")
    if not plan.fits:
        print("\nThis is estimated not to fit. Use more devices, or a shorter nexa.batch.seq_len.")
    print(f"\n{'Layout' if as_is else 'Recommended' if plan.fits else 'Leanest layout'}:\n  {plan.flags}")
