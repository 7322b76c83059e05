"""Take credentials out of URLs, and paths and account names out of what is made to be sent, such as a model card."""

import os
import pwd
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_PART = r"[^\s/'\"`,;()\[\]{}<>]+"
_PATH = re.compile(rf"(?<![^\s'\"`=(\[{{,:])(?:file://|~\w*|\.\.)?(?:/{_PART})+/?")
_HOME_FOLDERS = ("home", "Users", "users")
_STAND_IN = "user"
_IMPERSONAL = ("root", "admin", "nobody", "ubuntu")  # these accounts name nobody, and are ordinary words too
WITHHELD = "…"


def without_credentials(text: str) -> str:
    """Mark the place of each URL's user and password, and of a web address's query, which may be a signature."""
    text = re.sub(r"(?<=://)([^/\s]*|[^/\s:]+:(?!\d+/)\S*)@", f"{WITHHELD}@", text)  # a secret key may hold a slash
    return re.sub(r"(?i)(https?://[^?'\"]*\?)[^\s'\"]+", rf"\1{WITHHELD}", text)


class Redactor:
    """Knows this account, and the owners of `folders`. Paths that lead to those may also hold spaces and quotes."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        home, users = Path(os.path.expanduser("~")), {os.getuid()}
        places = {home}
        for folder in (Path(), *folders):
            with suppress(OSError):
                places |= {Path(os.path.abspath(folder)), folder.resolve()}
                users.add(folder.stat().st_uid)
        accounts = {home.name, os.environ.get("USER", ""), os.environ.get("LOGNAME", "")}
        for user in users:
            with suppress(KeyError):  # a container's user may have no name
                accounts.add(pwd.getpwuid(user).pw_name)
        self._accounts = accounts - {"", "~"}
        personal = sorted(self._accounts.difference(_IMPERSONAL), key=len, reverse=True) or [_STAND_IN]
        self._account = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, personal))})(?![^\W_])")
        known = {one for place in places for one in (place, *place.parents) if one.name}
        self._awkward = sorted((one for one in known if not _PATH.fullmatch(str(one))), key=str, reverse=True)

    def name(self, name: str) -> str:
        """The name of a run, a corpus or a file, without the folders above it or an account's name."""
        if name in self._accounts:
            return _STAND_IN
        return self._account.sub(_STAND_IN, self.text(name)).removeprefix("…/")

    def text(self, text: str) -> str:
        """Cut each path down to its last name.

        An account's name is replaced where it is part of a path or a longer name. Alone, `adam` or `max` is a word.
        """
        for folder in self._awkward:
            is_home = folder.name in self._accounts
            text = text.replace(f"{folder}/", "/…/").replace(str(folder), f"/…/{_STAND_IN if is_home else folder.name}")
        return re.sub(r"\S+", self._without_account, _PATH.sub(self._last_name, text))

    def values(self, tree: Any) -> Any:
        """Apply `text` to every string in nested lists and dictionaries, but not to keys."""
        if isinstance(tree, dict):
            return {key: self.values(value) for key, value in tree.items()}
        if isinstance(tree, list | tuple):
            return [self.values(value) for value in tree]
        return self.text(tree) if isinstance(tree, str) else tree

    def _last_name(self, found: re.Match[str]) -> str:
        written = found[0].rstrip(".:")  # the sentence's own
        path = Path(written)
        is_home = path.name in self._accounts or path.parent.name in _HOME_FOLDERS
        return f"…/{_STAND_IN if is_home else path.name}{found[0][len(written) :]}"

    def _without_account(self, word: re.Match[str]) -> str:
        return self._account.sub(_STAND_IN, word[0]) if re.search("[/@-]", word[0]) else word[0]
