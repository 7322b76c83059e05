"""The terms and acronyms of the packages glossaries, acronym and acro."""

import re

from nexa_ds.ingest.papers.latex_tokens import Tokens, tokenized

_DEFINER = re.compile(r"\\(newacronym|newabbreviation|acrodef|newacro|acro|DeclareAcronym|newglossaryentry)\b")
_LONGEST_DEFINITION = 4000  # characters
_FORMS = {
    "short": "gls glstext glsname glsentrytext glsentryname glsentryshort acrshort glsxtrshort ac acs",
    "long": "acrlong glsentrylong glsxtrlong acl",
    "full": "acrfull glsxtrfull glsfirst acf",
    "description": "glsdesc glsentrydesc",
    "symbol": "glssymbol",
}
# For each command in lower case: the form that it prints, and whether in the plural.
_USES = {
    f"\\{name}{ending}": (form, bool(ending))
    for form, names in _FORMS.items()
    for name in names.split()
    for ending in ("", "p" if len(name) < 4 and name != "gls" else "pl")
}


def is_term(command: str) -> bool:
    return command.lower() in _USES


class Glossary:
    """A document's entries, which are gathered first since a list of acronyms may stand after their use."""

    def __init__(self, source: str) -> None:
        self._entries: dict[str, dict[str, str]] = {}
        for found in _DEFINER.finditer(source):
            tokens = Tokens(tokenized(source[found.end() : found.end() + _LONGEST_DEFINITION]))
            fields, key = _fields(tokens.option() or []), "".join(tokens.argument())
            if found[1] in ("DeclareAcronym", "newglossaryentry"):
                fields = _fields(tokens.argument())
            else:
                short = tokens.argument() if found[1] in ("newacronym", "newabbreviation") else tokens.option()
                fields |= {"short": "".join(short or key), "long": "".join(tokens.argument())}
            self._entries[key] = {"short": fields.get("text") or fields.get("name", "")} | fields

    def term(self, command: str, key: str) -> str:
        """The LaTeX that a command such as \\gls prints, or "" if the document does not define it."""
        (form, is_plural), fields = _USES[command.lower()], self._entries.get(key, {})
        forms = dict(fields)
        if is_plural and fields:
            forms["short"] = fields.get("plural") or _plural(fields, "short")
            forms["long"] = _plural(fields, "long")
        if "long" in fields:
            forms["full"] = f"{forms['long']} ({forms['short']})"
        text = forms.get(form, "")
        return text[:1].upper() + text[1:] if command[1].isupper() else text


def _plural(fields: dict[str, str], form: str) -> str:
    whole = fields.get(f"{form}plural") or fields.get(f"{form}-plural-form")
    return whole or fields.get(form, "") + fields.get(f"{form}-plural", "s")


def _fields(written: list[str]) -> dict[str, str]:
    """Read `a=b, c={d, e}`."""
    parts, depth = [""], 0
    for character in "".join(written):
        depth += (character == "{") - (character == "}")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    pairs = (part.partition("=") for part in parts)
    return {key.strip(): re.sub(r"^\{([^{}]*)\}$", r"\1", value.strip()) for key, _, value in pairs}
