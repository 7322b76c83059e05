"""The built-in corpus: docstrings of packages that come with Nexa, read without importing them."""

import ast
import json
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from nexa_ds.keys import key64
from nexa_ds.storage.files import write_text
from nexa_ds.storage.scratch import cache_directory

SUBJECTS = {
    "physics": ("sympy", ["physics"]),
    "algebra": ("sympy", ["polys", "ntheory", "algebras", "combinatorics", "matrices"]),
    "analysis": ("mpmath", ["."]),
    "graphs": ("networkx", ["algorithms"]),
    "machine_learning": ("torch", ["nn"]),
}
_MIN_CHARS = 200


def builtin_file() -> Path:
    """Return the built-in corpus's JSON Lines file, which is cached for each set of package versions."""
    versions = [version(package).partition("+")[0] for package, _ in SUBJECTS.values()]
    path = cache_directory() / f"builtin-{key64(*versions):016x}.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        records = ({"domain": name, "text": text} for name in SUBJECTS for text in _texts(*SUBJECTS[name]))
        write_text(path, "".join(json.dumps(record) + "\n" for record in records))
    return path


def _texts(package: str, folders: list[str]) -> Iterator[str]:
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is a dependency of Nexa"
    for folder in folders:
        root = Path(spec.origin).parent / folder
        for file in sorted(root.rglob("*.py")):
            if "tests" not in file.relative_to(root).parts:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(file.read_bytes())
                yield from (text for text in _docstrings(tree) if len(text) >= _MIN_CHARS)


def _docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from _docstrings(child)
        elif isinstance(child, ast.Assign) and isinstance(child.value, ast.Constant):
            # mpmath keeps most of its documentation in string variables.
            yield child.value.value.strip() if isinstance(child.value.value, str) else ""
