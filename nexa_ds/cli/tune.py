import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Config, Data, MoreData, Overrides, all_data
from nexa_ds.errors import InputError


def command(
    config: Config = "tiny",
    data: Data = None,
    out: Annotated[Path, Option(metavar="STUDY", help="The study's directory. Parallel jobs can share it.")] = Path(
        "runs/study"
    ),
    trials: Annotated[int, Option(min=1, help="Total trials, over all jobs.")] = 20,
    steps: Annotated[int, Option(min=1, help="Training steps per trial.")] = 200,
    ranks: Annotated[int | None, Option(min=1, help="Ranks for each trial.  [default: one a GPU, or 1]")] = None,
    overrides: Overrides = None,
    more_data: MoreData = None,
) -> None:
    """Search optimizer hyperparameters over short runs, and write the best config.

    Example: nexa tune --data corpora/papers --trials 30 --set nexa.optimizer.name=azure_sky
    """
    from nexa_ds.cluster.stopping import StopRequest
    from nexa_ds.config import load_config
    from nexa_ds.corpus.locate import locate_corpus
    from nexa_ds.corpus.prepare import Options
    from nexa_ds.corpus.store import Corpus
    from nexa_ds.optim.tuning import Search, tune
    from nexa_ds.telemetry.terminal import quiet_libraries, say

    quiet_libraries()
    loaded = load_config(config, overrides or ())
    corpus = Corpus(
        locate_corpus(all_data(data, more_data), out / "corpus", Options(vocab_size=loaded.nexa.data.vocab_size), say)
    )
    if not any(corpus.split("validation", loaded.nexa.batch.seq_len).slots):
        raise InputError("The corpus has no validation documents to compare trials on. Prepare it with more documents.")
    out.mkdir(parents=True, exist_ok=True)
    stop = StopRequest()
    best = tune(
        Search(out, loaded, corpus.paths, corpus.fingerprint, steps, ranks), trials, lambda: bool(stop.reason()), say
    )
    flags = shlex.join(["--config", str(out / "best.json"), *(f"--data={path}" for path in corpus.paths)])
    print(f"Best: trial {best.number}, validation loss {best.value:.4f}. Next: nexa pretrain {flags}")
