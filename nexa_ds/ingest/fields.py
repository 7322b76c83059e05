"""Find which fields of a record hold its text, its prompt and its domain."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.ingest.answers import Answer, AnswerKey, read_answer
from nexa_ds.ingest.choices import USUAL_FIELDS, Layout, QuestionFields, find_question, unlettered
from nexa_ds.ingest.conversations import (
    MESSAGE_FIELDS,
    earlier_turns,
    from_messages,
    is_messages,
    is_reply,
    unused_keys,
)
from nexa_ds.ingest.records import (
    PASSAGE_FIELDS,
    FieldRecord,
    UnclearFields,
    as_text,
    as_words,
    field_key,
    lookup,
    unclear_field,
)
from nexa_ds.ingest.source import SPLIT_NAMES, domain_label
from nexa_ds.tokenizer.chat import REASONING_KEYS, Span
from nexa_ds.tokenizer.encoding import Document

TEXT_FIELDS = ("text", "content", "abstract", "body", "document", "article", "raw_content", "full_text")
SEQUENCE_FIELDS = ("sequence", "seq")
PROMPT_FIELDS = ("prompt", "question", "instruction", "problem")
RESPONSE_FIELDS = ("response", "answer", "completion", "output", "solution")
_DOMAIN = ("subject", "category", "categories", "meta.pile_set_name", "meta.redpajama_set_name")
OTHER_TEXT_FIELDS = ("contents", "conversation", "smiles", "canonical_smiles")  # if none of the above is there
_OTHER_RESPONSE = ("long_answer", "answers", "answerkey", "answer_key")
RESIDUES = re.compile(r"[A-Za-z*.\-]*")
HELD_OUT = "nexa_test_example"


@dataclass(frozen=True)
class Fields:
    """The field names that the user chose. Those left unset are detected in each record."""

    text: Sequence[str] = ()
    domain_field: str | None = None
    domain: str | None = None
    prompt: str | Sequence[str] | None = None
    response: str | None = None
    reasoning: str | None = None
    questions: QuestionFields = USUAL_FIELDS

    @property
    def _prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt or ())

    @property
    def names(self) -> list[str]:
        """The chosen fields that hold a document's text."""
        return [name for name in (*self.text, *self._prompts, self.response, *self.questions.names) if name]

    def wanted(self) -> set[str]:
        """Return the column names that identify a table's header row."""
        usual = (*TEXT_FIELDS, *OTHER_TEXT_FIELDS, *SEQUENCE_FIELDS, *PROMPT_FIELDS, *RESPONSE_FIELDS)
        is_chosen = self.text or self.prompt or self.response  # a question's names may be meant for another file
        return set(map(field_key, self.names if is_chosen else (*usual, *self.names)))

    def document(self, record: Any, file_domain: str, residues: bool) -> Document:
        """Convert a record to a document. Raises ValueError, with the reason, if it cannot be used."""
        return self.read(record, file_domain, residues)[0]

    def read(
        self, record: Any, file_domain: str, residues: bool, key: AnswerKey | None = None
    ) -> tuple[Document, list[str]]:
        """As `document`, and the names of the fields that hold something and are not used.

        `key` tells which choice a number means. Without it, an answer stays as it is written.
        """
        if isinstance(record, str):
            return Document((Span(record, True),), domain_label(self.domain or file_domain), residues), []
        if not isinstance(record, dict):
            raise ValueError(f"a record must be an object or a string, not {type(record).__name__}")
        if record.get(HELD_OUT):
            raise UnclearFields("this is a task's test example, which is never trained on. Name train.jsonl alone")
        fields = FieldRecord(record)
        document, messages = self._content(fields, self._domain(fields) or file_domain, key)
        if fields.present(["split"]) and (split := SPLIT_NAMES.get(str(lookup(record, "split")).strip().lower())):
            document = document._replace(split=split)
            fields.used.add("split")
        return document, [*fields.unused(), *dict.fromkeys(unused_keys(messages))]

    def answer(self, fields: dict[str, Any]) -> Answer | None:
        """The answer of a record that has choices, for its file's `AnswerKey`."""
        record = FieldRecord(fields)
        _, response, layout = self._layout(record)
        return read_answer(record, layout, response) if len(layout.choices) > 1 else None

    def _content(self, record: FieldRecord, domain: str, key: AnswerKey | None) -> tuple[Document, list[Any]]:
        """The document, and its messages as they are written."""
        names = list(self.text) if self.names else _find_text(record)
        if not names:
            prompt, reply = self._exchange(record, key)
            earlier = earlier_turns(record, prompt)
            given = sum(map(is_reply, [*earlier, *prompt])) if any(map(is_reply, prompt)) else 0
            messages = [*earlier, *prompt, *reply]
            return from_messages(messages, domain, given), messages
        values = [record.take(name, "--text-field") for name in names]
        if is_messages(values[0]) or (field_key(names[0]) in MESSAGE_FIELDS and isinstance(values[0], list)):
            messages = [*earlier_turns(record, values[0]), *values[0]]
            return from_messages(messages, domain), messages
        text = "\n\n".join(filter(None, map(as_text, names, values)))
        if all(field_key(name) in SEQUENCE_FIELDS for name in names) and RESIDUES.fullmatch(
            chain := "".join(text.split())
        ):
            return Document((Span(chain.upper(), True),), domain, residues=True), []
        return Document((Span(text, True),), domain), []

    def _layout(self, record: FieldRecord) -> tuple[list[str], str, Layout]:
        """The names of the prompt's parts and of the response, and the record's choices."""
        record.used.update(map(field_key, filter(None, (*self._prompts, self.response))))  # so they are no choices
        layout = find_question(record, self.questions)
        question, answer = self.questions.question, self.questions.answer
        if layout.choices:
            question = layout.question
            if layout.is_shuffled or not record.filled(RESPONSE_FIELDS):
                answer = layout.answer
        prompts = self._prompts or [question or record.one_of(PROMPT_FIELDS, (), "prompt")]
        return prompts, self.response or answer or record.one_of(RESPONSE_FIELDS, _OTHER_RESPONSE, "response"), layout

    def _exchange(self, record: FieldRecord, key: AnswerKey | None) -> tuple[list[Any], list[Any]]:
        """The messages of the prompt, and those of the response."""
        prompts, response, layout = self._layout(record)
        asked = [record.take(name, "--prompt-field" if self.prompt else "--question-field") for name in prompts]
        answer = record.take(response, "--response-field" if self.response else "--answer-field")
        if not is_messages(asked[0]):
            before = record.unread((*PASSAGE_FIELDS, "support") if layout.choices else PASSAGE_FIELDS)
            after = record.unread(["input"])  # Alpaca's layout
            parts = [record.text(name) for name in before] + list(map(as_words, prompts, asked))
            question = "\n\n".join(filter(None, parts + [record.text(name) for name in after]))
            if layout.choices:
                question = "\n".join([question.strip(), *_choice_lines(layout)])
            asked[0] = [{"role": "user", "content": question}]
        elif len(asked) > 1 or layout.choices:
            raise unclear_field(
                record.fields, f"{prompts[0]} holds messages, which nothing can join", "one --prompt-field"
            )
        if is_messages(answer):
            return asked[0], answer
        names = [self.reasoning] if self.reasoning else record.filled(REASONING_KEYS)
        reasoning = as_text(names[0], record.take(names[0], "--reasoning-field")) if names else ""
        if isinstance(answer, dict) and isinstance(answer.get("text"), list):  # SQuAD's answers, all equally right
            answer = answer["text"][0] if answer["text"] else ""
        elif key and len(layout.choices) > 1:
            answer = _reply(read_answer(record, layout, response), layout, key)
        reply = {"role": "assistant", "content": as_words(response, answer)}
        return asked[0], [reply | {"reasoning": reasoning} if reasoning else reply]

    def _domain(self, record: FieldRecord) -> str:
        if self.domain:
            return domain_label(self.domain)
        names = [self.domain_field] if self.domain_field else record.present(["domain"]) or record.present(_DOMAIN)
        if not names:
            return ""
        if len(names) > 1:
            raise unclear_field(
                record.fields, f"the domain could be {' or '.join(names)}", "--domain-field or --domain"
            )
        label = record.take(names[0], "--domain-field")
        if isinstance(label, list):
            label = label[0] if label else None
        if isinstance(label, dict):
            raise unclear_field(record.fields, f"{names[0]} holds an object, not a label", "a dotted --domain-field")
        name = domain_label("" if label is None else str(label)) or UNLABELLED
        # arXiv lists a paper's categories in one string, the primary one first.
        return name.split(" ")[0] if field_key(names[0]).endswith("categories") else name


def as_settings(options: Any) -> dict[str, Any]:
    """As `asdict`, without the fields of questions unless one is set. A run finds its corpus by a hash of this."""
    unset = ("questions", asdict(USUAL_FIELDS))
    return asdict(options, dict_factory=lambda items: dict(item for item in items if item != unset))


def _choice_lines(layout: Layout) -> list[str]:
    texts = unlettered(layout.choices, ".):")
    return [f"{one.label}. {text}" if one.label else text for one, text in zip(layout.choices, texts, strict=True)]


def _reply(answer: Answer, layout: Layout, key: AnswerKey) -> str:
    """An index becomes its choice's letter and text, since the prompt shows no indices. Other answers stay."""
    if layout.is_shuffled and len(answer.readings) == 1:
        return _choice_lines(layout)[min(answer.readings.values())]
    if not re.fullmatch(r"-?\d+(\.0+)?", answer.text):
        return answer.text
    index, is_counted = key.meant(answer)
    return _choice_lines(layout)[index] if is_counted else answer.text


def _find_text(record: FieldRecord) -> list[str]:
    """Return the name of the text field in a list, which is empty for a prompt-response record."""
    if record.present(["role"]) and record.present(["content"]):
        raise unclear_field(
            record.fields, 'this is one message; wrap each conversation as {"messages": [...]}', "--text-field"
        )
    names, prompts = record.present((*TEXT_FIELDS, *MESSAGE_FIELDS)), record.present(PROMPT_FIELDS)
    exchange = bool(prompts and (record.present(RESPONSE_FIELDS) or (not names and record.present(_OTHER_RESPONSE))))
    if names == ["document"]:  # which often names a file
        names += record.present(["contents"])
    if len(names) + exchange > 1:
        flags = "--text-field (repeat it to join)" + (", or --prompt-field" if exchange else "")
        raise unclear_field(record.fields, f"the text could be {' or '.join(names + prompts[:exchange])}", flags)
    return names or ([] if exchange else record.present((*SEQUENCE_FIELDS, *OTHER_TEXT_FIELDS))[:1])
