import os
import pty
import subprocess

import pytest
import torch
from helpers import NEXA, nexa
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, Sampling
from nexa_ds.errors import InputError
from nexa_ds.inference.generator import Conversation


def stock_reply(folder, turns, tokens):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids])
    unused = list(range(len(tokenizer), model.config.vocab_size))
    new = model.generate(ids, max_new_tokens=tokens, suppress_tokens=unused or None)[0, ids.shape[1] :]
    return tokenizer.decode([token for token in new if token != tokenizer.eos_token_id])


def test_a_pipe_is_one_conversation(upcycled):
    folder, turns = upcycled("qwen3") / "export", [{"role": "system", "content": "Be brief."}]
    for question in ("The cell?", "Why é"):
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": stock_reply(folder, turns, 6)})
    typed = "\ufeffThe cell?\r\n\r\nWhy é\r\n/reset\r\nThe cell?"
    flags = "--system", "Be brief.", "--max-new-tokens", "6"
    done = subprocess.run([*NEXA, "chat", folder, *flags], input=typed.encode(), capture_output=True, check=True)
    assert done.stdout.decode() == "".join(turns[index]["content"] + "\n" for index in (2, 4, 2))


def test_old_turns_make_room_and_a_long_message_loses_nothing(lively):
    notices = []
    conversation = Conversation(Generator(lively), Sampling(8), "Be brief.", notices.append)
    for number in range(6):
        reply = "".join(conversation.reply(f"The cell {number}?"))
    assert any("forgets the oldest" in notice for notice in notices) and 2 < len(conversation.turns) < 12
    assert (
        reply == stock_reply(lively, [{"role": "system", "content": "Be brief."}, *conversation.turns[:-1]], 8) + "\n"
    )
    before = list(conversation.turns)
    with pytest.raises(InputError, match="context is 128"):
        list(conversation.reply("why " * 200))
    assert conversation.turns == before


@pytest.mark.slow
def test_a_terminal_outlives_a_refused_message(lively):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"why " * 200 + b"\nThe cell?\n/exit\n")
    done = nexa("chat", lively, "--max-new-tokens", 4, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert (
        "Shorten it" in done.stderr
        and stock_reply(lively, [{"role": "user", "content": "The cell?"}], 4) in done.stdout
    )
