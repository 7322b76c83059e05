"""What the readers of papers share."""

import re
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, read_lines

# A heading of just "Reference" is as likely to be about a genome or a standard.
REFERENCES = re.compile(
    r"(?i)((\d+|[ivx]+)\.? +)?"
    r"(r ?eferences( and notes| cited)?|references? list|b ?ibliography|(literature|works) cited|notes and references)"
    r"[.:]?"
)
YEAR = re.compile(r"\b(1[89]|20)\d\d[a-z]?\b")
_ROMAN_TENS = ("", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx", "xc")
_ROMAN_ONES = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")


def too_large(path: Path, limit: int, unit: str) -> InputError:
    return InputError(f"{path} exceeds the limit of {limit:,} {unit} for its format. Split it, or leave it out.")


def whole_text(stream: Any, path: Path, encoding: str | None, notify: Any, limit: int = MAX_RECORD_CHARS) -> str:
    lines, size = [], 0
    for line in read_lines(stream, path, encoding, notify):
        lines.append(line)
        if (size := size + len(line)) > limit:
            raise too_large(path, limit, "characters")
    return "".join(lines)


def tidied(text: str, verbatim: list[str]) -> str:
    """Make single spaces and single blank lines, and drop headings with nothing under them at the end.

    Then each "\\0N\\0" becomes `verbatim[N]`, whose spacing is content.
    """
    text = re.sub(r" ?\n ?", "\n", re.sub(r"[ \t\xa0]+", " ", text))
    paragraphs = [one for one in re.split(r"\n{2,}", text.strip()) if one.strip("#-| ")]
    while len(paragraphs) > 1 and re.fullmatch(r"##+ .*", paragraphs[-1]):
        paragraphs.pop()
    return re.sub("\0(\\d+)\0", lambda mark: verbatim[int(mark[1])], "\n\n".join(paragraphs))


def kept_as_is(text: str, verbatim: list[str]) -> str:
    verbatim.append(text)
    return f"\0{len(verbatim) - 1}\0"


def underlined(text: str) -> str:
    """Typists write ±, ≤ and ≥ by underlining a sign."""
    return text.translate(str.maketrans("+<>", "±≤≥")) if text.strip() in ("+", "<", ">") else text


def roman(number: int) -> str:
    """A number under 100, in lower case."""
    return _ROMAN_TENS[number // 10] + _ROMAN_ONES[number % 10]


def fenced(code: str, language: str = "") -> str:
    return f"```{language}\n" + code.strip("\n").rstrip() + "\n```"
