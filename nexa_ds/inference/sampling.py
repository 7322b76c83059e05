"""Token sampling and stop strings."""

from dataclasses import dataclass

import torch

from nexa_ds.errors import InputError

_MAX_STOP_CHARS = 4096


@dataclass(frozen=True)
class Sampling:
    """Decoding settings. Temperature 0 is greedy; `top_k` 0 and `top_p` 1 keep every token."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if not (self.max_new_tokens >= 1 and self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError("Use max_new_tokens from 1, temperature and top_k from 0, and top_p above 0 and up to 1.")
        if "" in self.stop:
            raise InputError("A stop string is empty. Give it some text, or leave it out.")
        if max(map(len, self.stop), default=0) > _MAX_STOP_CHARS:
            raise InputError(f"A stop string is over the limit of {_MAX_STOP_CHARS:,} characters. Shorten it.")


def pick(logits: torch.Tensor, sampling: Sampling, draws: torch.Tensor) -> torch.Tensor:
    """Sample a token per row of logits [rows, vocabulary]. Uniform `draws` [rows] make it independent of batching."""
    if not sampling.temperature:
        return logits.argmax(-1)
    ranked, tokens = logits.float().topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    probabilities = ((ranked - ranked[:, :1]) / min(max(sampling.temperature, 1e-30), 1e30)).softmax(-1)
    probabilities *= probabilities.cumsum(-1) - probabilities < sampling.top_p
    ladder = probabilities.cumsum(-1)
    return tokens.gather(1, torch.searchsorted(ladder, draws[:, None].to(ladder) * ladder[:, -1:]))[:, 0]


def forcing(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Logits that leave stock `generate` no other token than each row's `chosen` one."""
    return torch.full_like(logits, -torch.inf).scatter(1, chosen[:, None], 0)


def cut_at_stop(text: str, stops: tuple[str, ...]) -> tuple[str, bool]:
    """Truncate `text` before its first stop string. Also returns whether there was one."""
    found = [at for stop in stops if (at := text.find(stop)) >= 0]
    return (text[: min(found)], True) if found else (text, False)


def settled(text: str, stops: tuple[str, ...]) -> str:
    """Return the prefix that is safe to stream: without a partial character or the start of a stop string."""
    text = text.rstrip("\ufffd")
    held = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(held, default=0)]
