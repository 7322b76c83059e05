import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Option

from nexa_ds.cli.options import Dtype, Model, Sources
from nexa_ds.errors import InputError

_HELP = "Type a message. /reset starts over, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def command(
    model: Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 512,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(min=0, help="0 keeps every token.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1)] = 1.0,
    seed: int = 0,
    dtype: Dtype = "auto",
    sources: Sources = None,
) -> None:
    """Talk to a model. From a pipe, each line is one message of the conversation.

    Example: nexa chat models/papers --sources papers/
    """
    from nexa_ds.terminal import quiet_libraries, say, show_line

    quiet_libraries()
    from nexa_ds import Generator, Sampling
    from nexa_ds.inference.generator import Conversation
    from nexa_ds.inference.sources import Sources as Index
    from nexa_ds.inference.sources import closest_sentence, with_passages

    sampling, is_live = Sampling(max_new_tokens, temperature, top_k, top_p, seed), sys.stdin.isatty()
    index = Index.read(sources) if sources else None
    conversation = Conversation(Generator(model, dtype), sampling, system, say)
    if is_live:
        say(_HELP)
    for line in filter(None, map(str.strip, _typed_lines() if is_live else _piped_lines())):
        if line in ("/exit", "/quit"):
            return
        if line == "/help":
            say(_HELP)
            continue
        if line == "/reset":
            conversation.turns.clear()
            continue
        try:
            passages = index.search(line) if index else []
            for piece in conversation.reply(line, with_passages(line, passages)):
                show_line(piece, end="")
            if passages and (sentence := closest_sentence(line, passages[0])):
                show_line(f"Closest sentence: {' '.join(sentence.split())}")
            if index:
                papers = "; ".join(dict.fromkeys(passage.paper for passage in passages))
                show_line(f"Sources: {papers or 'none shares a word with the question'}")
        except (InputError, KeyboardInterrupt) as error:
            if not is_live:
                raise
            say(str(error))


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # it drops the line
                yield input("\n> ")
    print()


def _piped_lines() -> Iterator[str]:
    with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as lines:
        try:
            yield from lines
        except UnicodeDecodeError:
            raise InputError("The input is not UTF-8. Convert it first, such as with iconv.") from None
