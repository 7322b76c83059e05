"""Keep only the good answers of preference data: the chosen one of a pair, and those that are not labelled as bad."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from nexa_ds.ingest.conversations import MESSAGE_FIELDS, is_messages, is_reply
from nexa_ds.ingest.fields import PROMPT_FIELDS, RESPONSE_FIELDS, Fields
from nexa_ds.ingest.records import NOTHING, FieldRecord, as_truth, field_key
from nexa_ds.tokenizer.encoding import Document

_CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output")
_VERDICTS = ("label", "kto_tag", "is_correct", "correct", "desirable", "thumbs_up")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


class Preferences:
    """Picks the good answers of one file, and counts the others. Its first records show what its labels mean."""

    def __init__(self, first_records: Sequence[Any], fields: Fields) -> None:
        records = [FieldRecord(record) for record in first_records if isinstance(record, dict)]
        self._has_pairs = not fields.names and any(record.present(_CHOSEN) for record in records)
        self._verdicts = [name for name in _VERDICTS if all(_may_be_verdict(record, name) for record in records)]
        self._pairs, self._bad = 0, Counter[str]()

    def with_chosen(self, value: Any) -> Any:
        """Rewrite a pair as a prompt and a response. Any other record stays."""
        if not self._has_pairs or not isinstance(value, dict):
            return value
        record = FieldRecord(value)
        if not (names := record.filled(_CHOSEN)) or record.filled(RESPONSE_FIELDS):
            return value
        chosen = _as_messages(record.take(names[0]))
        prompts = record.filled(MESSAGE_FIELDS) or record.filled(PROMPT_FIELDS)[:1] or record.filled(["input"])
        if is_messages(chosen) and not is_reply(chosen[0]):  # a whole conversation, which repeats the prompt
            record.used.update(record.present((*MESSAGE_FIELDS, *PROMPT_FIELDS, "input")))
            exchange = {"prompt": chosen[:-1], "response": chosen[-1:]}
        elif prompts:
            exchange = {"prompt": record.take(prompts[0]), "response": chosen}
        else:
            exchange = {"text": chosen}
        self._pairs += 1
        return {name: value[name] for name in record.unused()} | exchange

    def judged(self, value: Any, document: Document, unused: list[str]) -> tuple[Document, list[str]]:
        """Mask a conversation that one of its `unused` fields calls bad. Also returns the fields that stay unused."""
        if not document.messages:  # the label of a text is its class
            return document, unused
        verdicts = [name for name in unused if field_key(name) in self._verdicts and as_truth(value[name]) is not None]
        if bad := [name for name in verdicts if not as_truth(value[name])]:
            self._bad[bad[0]] += 1
            document = document._replace(spans=tuple(span._replace(trained=False) for span in document.spans))
        return document, [name for name in unused if name not in verdicts]

    def notices(self) -> Iterator[str]:
        if self._pairs:
            yield f"of {self._pairs:,} pair(s) of answers, only the chosen one is trained on."
        for name, count in self._bad.items():
            yield (
                f"left out {count:,} answer(s) that the field {name} marks as bad. They count as empty. "
                "If the field means something else, rename it."
            )


def _may_be_verdict(record: FieldRecord, name: str) -> bool:
    """A label with other values than two is a class, and one beside choices is an index."""
    if not record.present([name]) or (value := record.take(name)) in NOTHING:
        return True
    is_a_number = str(value).strip()[:1].isdecimal()
    return as_truth(value) is not None and not (is_a_number and record.present(("choices", "options", "a")))


def _as_messages(answer: Any) -> Any:
    """One message, or a transcript in which Human and Assistant speak, becomes a list of messages."""
    if is_messages([answer]):
        return [answer]
    if isinstance(answer, str) and answer.lstrip().startswith("Human:"):
        _, *parts = _SPEAKER.split(answer)
        return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return answer
