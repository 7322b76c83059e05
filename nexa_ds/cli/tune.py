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
    width: Annotated[
        int | None, Option(min=8, help="Tune a proxy of this hidden size, such as 128, in the model's place.")
    ] = None,
) -> None:
    """Search optimizer hyperparameters over short runs, and write the best config.

    Example: nexa tune --config mini --width 128 --data corpora/papers --trials 30
    """
    from nexa_ds.cluster.stopping import StopRequest
    from nexa_ds.config import load_config
    from nexa_ds.config.loading import recipe_version_in
    from nexa_ds.corpus.store import Corpus
    from nexa_ds.ingest.locate import locate_corpus
    from nexa_ds.ingest.prepare import Options
    from nexa_ds.terminal import quiet_libraries, say
    from nexa_ds.tuning import Search, scaled_settings, tune

    quiet_libraries()
    # A study keeps the recipe that it began with.
    version = next(filter(None, map(recipe_version_in, sorted(out.glob("trial-*/config.json")))), None)
    loaded = load_config(config, overrides or (), recipe_version=version)
    if width and (width % 8 or width > loaded.nexa.model.hidden_size):
        raise InputError(
            f"--width is {width}. Give a multiple of 8, up to the model's hidden_size of "
            f"{loaded.nexa.model.hidden_size}. To tune for a wider model, name that one in --config."
        )
    corpus = Corpus(
        locate_corpus(all_data(data, more_data), out / "corpus", Options(vocab_size=loaded.nexa.data.vocab_size), say)
    )
    if not any(corpus.split("validation", loaded.nexa.batch.seq_len).slots):
        raise InputError("The corpus has no validation documents to compare trials on. Prepare it with more documents.")
    out.mkdir(parents=True, exist_ok=True)
    stop = StopRequest()
    search = Search(out, loaded, corpus.paths, corpus.fingerprint, steps, ranks, width)
    best = tune(search, trials, lambda: bool(stop.reason()), say)
    rounded = {key: float(f"{value:.3g}") for key, value in best.params.items()}
    print(f"Settings for the full model, of width {loaded.nexa.model.hidden_size}:")
    print("\n".join(f"  {setting}" for setting in scaled_settings(rounded, loaded.nexa.steps)))
    flags = shlex.join(["--config", str(out / "best.json"), *(f"--data={path}" for path in corpus.paths)])
    print(f"Best: trial {best.number}, validation loss {best.value:.4f}. Next: nexa pretrain {flags}")
