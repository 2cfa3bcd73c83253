"""Parsing of stored config text without executing it."""

import ast
from typing import Any


def parse_config_text(text: Any) -> dict[str, Any]:
    """Extract the top-level assignments of a stored config, without executing any code.

    Args:
        text: Python source, as written by mmengine.

    Returns:
        The values by name, with None for any that is not a literal or a `dict(...)` call. Empty
        if `text` is not a string of valid Python.
    """
    try:
        statements = ast.parse(text).body if isinstance(text, str) else []
    except (SyntaxError, ValueError, RecursionError):
        return {}
    return {
        target.id: _parse_value(statement.value)
        for statement in statements
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }


def _parse_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict":
        return {keyword.arg: _parse_value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List):
        return [_parse_value(element) for element in node.elts]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
