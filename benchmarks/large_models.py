"""The full `cot` model trains, resumes and exports; `ultramax` at full width takes a 20,480-token sequence."""

import resource
from pathlib import Path

from common import log, nexa, parser, sets, workspace

from nexa_ds.corpus.store import Corpus
from nexa_ds.ingest.prepare import Options, prepare

LENGTH = 20_480
COMMON = {
    "nexa.model.vocab_size": 32_768,
    "nexa.eval.tokens_per_domain": 1,
    "nexa.checkpoint.keep": 1,
    "nexa.checkpoint.keep_best": False,
}


def cot(folder: Path, corpus: Path) -> None:
    settings = sets(
        COMMON
        | {
            "nexa.batch.tokens": 1024,
            "nexa.batch.seq_len": 512,
            "nexa.compile": False,
            "nexa.schedule.warmup_steps": 10,
        }
    )
    command = ["pretrain", "--config=cot", "--data", corpus, "--out", folder / "cot", *settings]
    print(nexa(*command, "--stop-after=3").splitlines()[0])
    assert "Resuming from step 3" in nexa(*command, "--stop-after=5")
    print(
        "losses",
        [round(row["loss"], 3) for row in log(folder / "cot")],
        "seconds",
        [round(row["step_seconds"], 1) for row in log(folder / "cot")],
    )
    print(f"peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB")
    print(nexa("export", folder / "cot", "--out", folder / "model", "--dtype=bfloat16"))


def long_context(folder: Path, corpus: Path) -> None:
    source = Corpus([corpus])
    tokens = [token for _, document in source.documents("train") for token in document[:-1]][: LENGTH - 1]
    (folder / "book.txt").write_text(source.tokenizer.decode(tokens))
    prepare([str(folder / "book.txt")], folder / "book", Options(tokenizer=str(corpus)))
    length = Corpus([folder / "book"]).tokens
    (folder / "book.txt").write_text(source.tokenizer.decode(tokens) + " a" * (LENGTH - length))
    assert (
        prepare([str(folder / "book.txt")], folder / "book", Options(tokenizer=str(corpus)), overwrite=True)["tokens"]
        == LENGTH
    )
    for ranks in (1, 2):
        settings = COMMON | {
            "nexa.batch.tokens": LENGTH,
            "nexa.batch.seq_len": LENGTH,
            "nexa.model.num_hidden_layers": 2,
        }
        settings |= {"nexa.sequence_parallel": ranks, "expert_parallel.autoep_size": ranks, "nexa.compile": False}
        run = folder / f"long-{ranks}"
        nexa(
            "pretrain",
            "--config=ultramax",
            "--data",
            folder / "book",
            "--out",
            run,
            "--steps=1",
            "--ranks",
            ranks,
            *sets(settings),
        )
        row = log(run)[0]
        print(
            f"{ranks} rank(s): {row['tokens']:,} tokens predicted, loss {row['loss']:.5f}, "
            f"gradient norm {row['grad_norm']:.4f}, {row['step_seconds']:.0f} s"
        )


if __name__ == "__main__":
    options = parser(__doc__, "cot", "long").parse_args()
    for part in options.only:
        with workspace(options.data, 32_768) as places:
            {"cot": cot, "long": long_context}[part](*places)
