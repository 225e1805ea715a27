"""A calculator, as a function tool: `multi_turn.function_tool_path=pkg://verl_like.agents.calculator`."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from verl_like.agents.guard import BadCall
from verl_like.agents.tools import function_tool

LONGEST = 500
OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


@function_tool
def calculator(expression: str) -> str:
    """Computes an arithmetic expression, to 15 digits.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (3 + 4) * 2.5
    """
    text = str(expression).strip().replace("^", "**")
    try:
        if len(text) > LONGEST:
            raise ValueError(f"it has over {LONGEST} characters")
        tree = ast.parse(text, mode="eval")
        return f"{_value(tree.body):.15g}"
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise BadCall(f"this cannot be computed: {error}") from None


def _value(node: ast.expr) -> float:
    """In floating point, so that no power can take long."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    if isinstance(node, ast.UnaryOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](_value(node.operand))
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return float(OPERATIONS[type(node.op)](_value(node.left), _value(node.right)))
    raise ValueError("only numbers and arithmetic are allowed")
