import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Dtype, Json, Model
from nexa_ds.errors import InputError


def command(
    model: Model,
    prompt: Annotated[str | None, Option(help="One prompt, whose completion streams.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="One prompt per line, or records with a `prompt` field.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(min=0, help="0 keeps every token.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1)] = 1.0,
    seed: int = 0,
    stop: Annotated[list[str] | None, Option(help="End a completion before this text. Repeatable.")] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the chat template, for a fine-tuned model.")] = False,
    dtype: Dtype = "auto",
    cache_tokens: Annotated[
        int | None, Option(min=2, help="The KV cache's size.  [default: 16384, or the context]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Generate text from a prompt, or from a file of prompts.

    Example: nexa generate models/mini --prompt "The Hamiltonian of" --temperature 0.7
    """
    from nexa_ds.terminal import quiet_libraries, show_line
    from nexa_ds.tokenizer.tokenizer import check_prompt

    if (prompt is None) == (prompts is None):
        raise InputError("Pass either --prompt TEXT or --prompts FILE.")
    texts = _read_prompts(prompts) if prompts else [prompt or ""]
    for text in texts:
        check_prompt(text)
    quiet_libraries()
    from nexa_ds import Generator, Sampling

    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed, tuple(stop or ()))
    generator = Generator(model, dtype, cache_tokens)
    if prompt is not None and not as_json:
        lead = "" if chat else prompt  # held back until the prompt has been accepted
        for piece in generator.stream(prompt, sampling, chat):
            show_line(lead + piece, end="")
            lead = ""
        show_line(lead)
        return
    for result in generator.generate(texts, sampling, chat):
        show_line(
            json.dumps(asdict(result)) if as_json else result.prompt + ("\n" if chat else "") + result.completion + "\n"
        )


def _read_prompts(path: Path) -> list[str]:
    from nexa_ds.ingest.columns import read_columns
    from nexa_ds.ingest.streams import open_bytes, read_lines
    from nexa_ds.terminal import say

    if {".jsonl", ".json", ".csv", ".tsv", ".parquet"} & set(path.suffixes):
        texts = [cells[0] for _, cells in read_columns(path, say, ("prompt", "question", "text"))]
    else:
        with open_bytes(path) as (stream, _):
            texts = [line.rstrip("\n") for line in read_lines(stream, path, None, say) if line.strip()]
    if not texts:
        raise InputError(f"{path} holds no prompt. Write one a line.")
    return texts
