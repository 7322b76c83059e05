"""Read a model's formula into SymPy by walking its syntax tree. No part of it is ever run as Python."""

import ast
import operator
from typing import Any

import sympy

X = sympy.Symbol("x")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_FUNCTIONS = {"sin": sympy.sin, "cos": sympy.cos, "exp": sympy.exp}
_MAX_CHARS, _MAX_POWER, _MAX_NESTING = 120, 6, 2  # together they bound the work that SymPy can be given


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
