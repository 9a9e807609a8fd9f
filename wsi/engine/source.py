"""Identify Python code by its syntax tree, which does not depend on the interpreter version."""

import __future__

import ast
import dis
import inspect
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

type _FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}


def serialize_syntax(node: Any) -> str:
    """Serialize the syntax tree `node` without positions, comments and docstrings.

    Empty fields are omitted, because new Python versions add fields with empty defaults.
    """
    if isinstance(node, list):
        return f"[{','.join(serialize_syntax(item) for item in node if not _is_docstring(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={serialize_syntax(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if value and name not in _IGNORED_FIELDS
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def serialize_code(code: CodeType) -> str | None:
    """Serialize the parameters and body of the function that was compiled to `code`.

    Return None if its source is unavailable or was edited after it was compiled.
    """
    try:
        source = "".join(inspect.findsource(code)[0])
        with warnings.catch_warnings(action="ignore"):
            node = _find_function_node(source, code)
    except OSError, SyntaxError, ValueError:
        return None
    if node is None:
        return None
    return serialize_syntax([node.args, node.body, getattr(node, "decorator_list", [])])


def _find_function_node(source: str, code: CodeType) -> _FunctionNode | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    tree, compiled_codes = _compile_source(source, flags)
    if code not in compiled_codes:
        return None
    candidates = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    # One line can hold several lambdas. Nested ones come later in `ast.walk` and win a tie.
    return max(candidates[::-1], key=lambda node: _count_instructions(node, code), default=None)


@lru_cache(maxsize=8)
def _compile_source(source: str, flags: int) -> tuple[ast.Module, set[CodeType]]:
    """Return the syntax tree of `source` and every code object that it can compile to."""
    tree = ast.parse(source)
    # Notebooks compile each statement separately, which can produce different bytecode.
    units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    compiled_units = (compile(unit, "", "exec", flags, dont_inherit=True) for unit in units)
    return tree, {code for unit in compiled_units for code in walk_code(unit)}


def _count_instructions(node: _FunctionNode, code: CodeType) -> int:
    """Count the instructions of `code` whose source range is inside the body of a lambda."""
    if not isinstance(node, ast.Lambda):
        return 0
    start = node.body.lineno, node.body.col_offset
    end = node.body.end_lineno or 0, node.body.end_col_offset or 0
    return sum(
        start <= (line or 0, column or 0) < (end_line or 0, end_column or 0) <= end
        for line, end_line, column, end_column in code.co_positions()
    )


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and its nested code objects, except those that evaluate annotations."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":
            yield from walk_code(constant)


def list_references(code: CodeType) -> tuple[list[str], set[str]]:
    """Return the sorted global names that `code` reads, and the modules that it may import."""
    global_names, module_names, package = set(), set(), ""
    for nested_code in walk_code(code):
        for instruction in dis.get_instructions(nested_code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                module_names.add(package := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                module_names.add(f"{package}.{instruction.argval}")
    return sorted(global_names), module_names
