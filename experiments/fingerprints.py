"""Ours: a fingerprint of the code that this process is running.

A saved model or calibrator has a fingerprint in its file name, so it is reused only by code that would make it again.

A fingerprint starts from a few functions or classes, and follows the names that they use: to helpers, to constants,
and into other modules. It stops at installed libraries. Comments, docstrings and error messages do not count.
It describes the objects in memory, so editing a file does not change the fingerprint of a run that has started.
"""

from __future__ import annotations

import ast
import dis
import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any


def fingerprint(*values: Any) -> str:
    """Six hexadecimal digits, which change if these functions, classes and constants would behave differently."""
    return hashlib.sha256(repr(describe(values, seen={})).encode()).hexdigest()[:6]


def describe(value: Any, seen: dict[int, Any]) -> Any:
    """The value as nested lists of text. `seen` holds the objects that have been described already, by their id."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, tuple | list):
        return [describe(item, seen) for item in value]
    if id(value) in seen:  # functions may call each other in a circle
        return getattr(value, "__qualname__", "seen before")
    seen[id(value)] = value
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item, seen)) for item in value)
    return describe(parts_of(value), seen)


def parts_of(value: Any) -> Any:
    """The other values that decide how this one behaves."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, ModuleType):  # the function that uses a module follows the names that it needs
        return value.__name__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, cached_property):
        return value.func
    if is_our_function(value):
        return parts_of_function(value)
    if hasattr(value, "__wrapped__"):  # a library's decorator, such as the one that torch adds to an optimiser's step
        return value.__wrapped__
    if isinstance(value, type) and is_our_module(value.__module__):
        return parts_of_class(value)
    if hasattr(value, "__qualname__"):  # a library's function or class
        return value.__qualname__
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    if is_our_module(type(value).__module__):
        return type(value), getattr(value, "__dict__", None)
    return re.sub(" at 0x\\w+", "", repr(value))  # an address differs from run to run


def parts_of_function(function: FunctionType) -> list[Any]:
    """Its code, its defaults, and the values that it reads from enclosing functions and from modules."""
    used = {name for code in nested_code(function.__code__) for name in code.co_names}
    names = sorted(name for name in used if not name.startswith("__"))  # __file__ differs from clone to clone
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    own_globals = {name: function.__globals__[name] for name in names if name in function.__globals__}

    attributes = []  # such as helper in module.helper
    imported_inside = [sys.modules.get(name) for name in names]
    for module in [*own_globals.values(), *enclosed, *imported_inside]:
        if isinstance(module, ModuleType) and is_our_module(module.__name__):
            attributes += [(name, vars(module)[name]) for name in names if name in vars(module)]
    defaults = function.__defaults__, function.__kwdefaults__
    return [outline(function.__code__), defaults, enclosed, own_globals, attributes]


def parts_of_class(kind: type) -> list[Any]:
    """Its methods and constants. Python adds special names of its own, which differ between its versions."""
    written = {}
    for name, member in vars(kind).items():
        is_generated = not is_our_function(member) or member.__code__.co_filename == "<string>"
        if not (name.startswith("__") and is_generated):
            written[name] = member
    return [kind.__bases__, sorted(written.items())]


def is_our_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_our_module(value.__globals__.get("__name__", "__main__"))


def is_our_module(name: str) -> bool:
    """True for collabgap's modules and the user's own. False for Python's, and for installed packages."""
    package = name.partition(".")[0]
    folders = getattr(sys.modules.get(package), "__path__", [])
    is_installed = package != "experiments" and any("-packages" in folder for folder in folders)
    return not is_installed and package not in sys.stdlib_module_names


# The code of one function


def outline(code: CodeType) -> Any:
    """A function's syntax, which is the same in every version of Python.

    If its file has changed since it was imported, or if it has no file, its compiled instructions are used instead.
    """
    on_disk = outlines_in_file(code.co_filename)
    if code in on_disk:
        return on_disk[code]
    instructions = [instruction for part in nested_code(code) for instruction in dis.get_instructions(part)]
    return [(step.opname, step.argval) for step in instructions if not isinstance(step.argval, CodeType)]


@cache
def outlines_in_file(filename: str) -> dict[CodeType, str]:
    """The syntax of each function in a file, by the code that it compiles to. Each file is read only once."""
    try:
        tree = ast.parse(Path(filename).read_bytes())
        compiled = compile(tree, filename, "exec", dont_inherit=True)
    except (OSError, SyntaxError):
        return {}
    definitions = defaultdict(list)
    for node in ast.walk(tree):
        definitions[first_line(node)].append(node)
    calls_on_import = [node for node in tree.body if isinstance(node, ast.Expr)]  # these may set a library's options
    return {code: repr(syntax(definitions[code.co_firstlineno] + calls_on_import)) for code in nested_code(compiled)}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of the functions that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def first_line(node: ast.AST) -> int | None:
    """The line on which a function's definition starts, or None for any other node."""
    if isinstance(node, ast.FunctionDef):
        return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return node.lineno if isinstance(node, ast.Lambda) else None


def syntax(node: Any) -> Any:
    """A syntax tree as nested lists, without its docstrings and error messages."""
    if isinstance(node, list):
        return [syntax(item) for item in node if not is_docstring(item)]
    if isinstance(node, ast.Raise):
        return "raise"
    if isinstance(node, ast.AST):
        fields = [(name, syntax(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return [type(node).__name__, fields]
    return repr(node)


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
