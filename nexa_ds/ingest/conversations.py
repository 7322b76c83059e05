"""Turn messages into a document that trains on the replies that are meant to be learned."""

from collections.abc import Iterator, Sequence
from typing import Any

from nexa_ds.ingest.records import NOTHING, FieldRecord, as_truth, field_key
from nexa_ds.tokenizer.chat import checked_conversation, checked_message, render, split_message
from nexa_ds.tokenizer.encoding import Document

MESSAGE_FIELDS = ("messages", "conversations")
_SYSTEM = ("system", "system_prompt")
_TRAINED_IF_TRUE = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "compute_loss", "calculate_loss"),
    *("train", "training", "trainable", "train_on", "should_train", "learn"),
)
_TRAINED_IF_FALSE = ("masked", "is_masked", "mask_loss", "ignore", "ignore_loss", "no_loss", "skip_loss")


def is_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & set(value[0]))
    )


def is_reply(message: Any) -> bool:
    return checked_message(message)["role"] == "assistant"


def from_messages(messages: Sequence[Any], domain: str, given: int = 0) -> Document:
    """The first `given` replies are part of the prompt. They are not trained on, and nor is one that is marked so."""
    spans = render(messages)
    for index, reply in enumerate(filter(is_reply, messages)):
        if index < given or any(weight <= 0 for weight in map(_weight, _other_keys(reply)) if weight is not None):
            spans[2 * index + 1] = spans[2 * index + 1]._replace(trained=False)
    return Document(tuple(spans), domain, messages=tuple(checked_conversation(messages)))


def unused_keys(messages: Sequence[Any]) -> Iterator[str]:
    """The keys within messages that have no effect. A weight has one only if it says all or nothing, of a reply."""
    for message in messages:
        for key in _other_keys(message):
            if (weight := _weight(key)) != 0 and not (weight == 1 and is_reply(message)):
                yield f"{key[0]} (in a message)"


def _other_keys(message: Any) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in split_message(message)[1] if value not in NOTHING]


def _weight(item: tuple[str, Any]) -> float | None:
    """The weight in the loss that a key and its value ask for, or None if the key is about something else."""
    key, value = field_key(item[0]), item[1]
    if key == "mask":
        raise ValueError("a message has `mask`, which some tools set to train on it and others not to. Call it `train`")
    if key not in (*_TRAINED_IF_TRUE, *_TRAINED_IF_FALSE):
        return None
    if (truth := as_truth(value)) is not None:
        return float(truth == (key in _TRAINED_IF_TRUE))
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"a message's {key} is {value!r:.40}, which is neither true, false nor a number") from None


def earlier_turns(record: FieldRecord, messages: Sequence[Any]) -> list[Any]:
    """A system prompt and a history that stand beside the conversation. A history may be pairs of texts."""
    turns: list[Any] = []
    if not messages or checked_message(messages[0])["role"] != "system":
        texts = [record.text(name) for name in record.unread(_SYSTEM)[:1]]
        turns += [{"role": "system", "content": text} for text in texts if text.strip()]
    for turn in (record.take("history") or ()) if record.unread(["history"]) else ():
        if isinstance(turn, list) and len(turn) == 2:
            turns += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        elif is_messages([turn]):
            turns.append(turn)
        else:
            raise ValueError("history must be a list of messages, or of [prompt, response] pairs")
    return turns
