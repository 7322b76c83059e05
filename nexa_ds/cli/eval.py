import json
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Dtype, Json, Model


def command(
    model: Model,
    data: Annotated[
        list[str] | None, Option(metavar="CORPUS", help="Default: the corpus that the run trained on.")
    ] = None,
    seq_len: Annotated[int | None, Option(min=2, help="The longest chunk.  [default: as in training]")] = None,
    tokens_per_domain: Annotated[int | None, Option(min=1, help="Read a sample.  [default: everything]")] = None,
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Report loss and expert use by domain, on a corpus's validation split.

    Example: nexa eval models/mini --data corpora/papers
    """
    from nexa_ds.telemetry.terminal import print_table, quiet_libraries

    quiet_libraries()
    import numpy as np

    from nexa_ds.api import evaluate

    result = evaluate(model, data or None, seq_len=seq_len, tokens_per_domain=tokens_per_domain, dtype=dtype)
    if as_json:
        print(json.dumps(result))
        return
    rows = []
    for name, loss in result["val_loss_by_domain"].items():
        counts = np.sum(result["expert_tokens"][name], 0)
        favourites = ", ".join(f"{expert}: {counts[expert] / counts.sum():.0%}" for expert in np.argsort(-counts)[:4])
        rows.append((name, f"{loss:.4f}", favourites))
    print_table(["domain", "loss", "most used experts"], [*rows, ("all", f"{result['val_loss']:.4f}", "")])
    dead = ", ".join(f"layer {layer} expert {expert}" for layer, expert in result["dead_experts"]) or "none"
    print(
        f"specialisation {result['specialisation']:.3f}; "
        f"busiest expert {result['busiest_expert_load']:.2f} x the mean load; dead experts: {dead}"
    )
