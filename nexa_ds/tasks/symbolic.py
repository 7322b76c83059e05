"""Symbolic regression: from a table of points to a formula."""

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any

import numpy as np
import sympy

from nexa_ds.tasks.base import Example, Score, Task

_TERMS: dict[str, Callable[[float], float]] = {
    "x**3": lambda x: x**3,
    "x**2": lambda x: x**2,
    "sin(x)": math.sin,
    "cos(x)": math.cos,
    "x": lambda x: x,
}
_FRESH = (-1.85, -1.35, -0.65, -0.15, 0.35, 0.85, 1.45, 1.95)  # held-out x values, which no prompt contains
_GOOD_FIT = 0.99
X = sympy.Symbol("x")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_FUNCTIONS = {"sin": sympy.sin, "cos": sympy.cos, "exp": sympy.exp}
_MAX_CHARS, _MAX_POWER, _MAX_NESTING = 120, 6, 2  # together they bound the work that SymPy can be given


class Symbolic(Task):
    """Recover a formula of up to three integer-weighted terms and a constant from its values at x = -2 to 2.

    Test formulas never occur in training.
    """

    max_new_tokens = 32
    default_count = 60_000

    def examples(self, random: Random, source: Path | None) -> Iterator[Example]:
        coefficients = [number for number in range(-5, 6) if number]
        while True:
            chosen = random.sample(list(_TERMS), random.choice((1, 2, 2, 3, 3, 3)))
            terms = {name: random.choice(coefficients) for name in _TERMS if name in chosen}
            constant = random.randint(-4, 4)
            formula = "".join(f"{weight:+d}*{name}" for name, weight in terms.items()) + f"{constant:+d}"
            values = {
                x: constant + sum(weight * _TERMS[name](x) for name, weight in terms.items()) for x in range(-2, 3)
            }
            yield Example(
                " ".join(f"{x}:{round(y, 1) + 0.0:+05.1f}" for x, y in values.items()),
                formula.lstrip("+"),
                group=formula,
            )

    def score(self, test: Sequence[Example], answers: Sequence[str], train: Sequence[Example]) -> Score:
        common = Counter(example.response for example in train).most_common(1)[0][0]
        metrics, curves = [], {}
        for name, guesses in (("model", answers), ("baseline", [common] * len(test))):
            valid, fits, same = zip(*map(judge, guesses, (example.response for example in test)), strict=True)
            good = [fit >= _GOOD_FIT for fit in fits]
            named = {"valid": valid, "mean_r2_on_fresh_points": fits, "r2_above_0.99": good, "equivalent": same}
            metrics.append({key: float(mean(values)) for key, values in named.items()})
            curves[name] = sorted(fits)
        return Score(metrics[0], metrics[1], "the most common training formula", {"R² on fresh points, sorted": curves})


@cache
def judge(answer: str, truth: str) -> tuple[bool, float, bool]:
    """Return whether the answer parses, its R² on held-out points (at least 0), and whether SymPy finds it correct."""
    guess, target = parse_formula(answer), parse_formula(truth)
    if guess is None or target is None:
        return False, 0.0, False
    guessed, wanted = _fresh_values(guess), _fresh_values(target)
    with np.errstate(all="ignore"):
        fit = float(1 - ((guessed - wanted) ** 2).mean() / wanted.var())
    return True, fit if fit > 0 else 0.0, fit > 1 - 1e-9 and sympy.simplify(guess - target) == 0


@cache
def _fresh_values(formula: sympy.Expr) -> np.ndarray:
    return np.array([value_at(formula, x) for x in _FRESH])


def parse_formula(text: str) -> sympy.Expr | None:
    """Parse a formula safely. None for anything but arithmetic on x, numbers, small whole powers, sin, cos and exp."""
    if len(text) > _MAX_CHARS:
        return None
    try:
        formula = _convert(ast.parse(text.strip().replace("^", "**"), mode="eval").body, 0)
    except (SyntaxError, ValueError, MemoryError):
        return None
    return None if formula.has(sympy.zoo, sympy.nan) else formula


def _convert(node: ast.expr, nesting: int) -> sympy.Expr:
    match node:
        case ast.Name(id="x"):
            return X
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool) and value < 1e6:
            return sympy.Rational(str(value))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_convert(operand, nesting)
        case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int() as power)) if (
            power <= _MAX_POWER and nesting < _MAX_NESTING
        ):
            return _convert(base, nesting + 1) ** int(power)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_convert(left, nesting), _convert(right, nesting))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if (
            name in _FUNCTIONS and nesting < _MAX_NESTING
        ):
            return _FUNCTIONS[name](_convert(argument, nesting + 1))
    raise ValueError("not part of the grammar")


def value_at(formula: sympy.Expr, x: float) -> float:
    """Evaluate a formula at `x`. NaN if it has no real value there."""
    try:
        return float(formula.evalf(subs={X: x}))
    except (TypeError, OverflowError, ZeroDivisionError):
        return float("nan")
