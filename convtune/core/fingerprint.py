"""A digest of Python code as it is loaded: what it does, and every value that it can reach.

Comments, line numbers and file names do not count. A library counts by its name and version.
"""

import ast
import copyreg
import ctypes
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from convtune.core.errors import is_users_file

# From Python 3.14 a function computes annotations. It reaches a class's caches and line number.
_BOOKKEEPING = ("_abc_impl", "__annotate__", "__annotate_func__")


def fingerprint(value: object, home: str = "") -> str:
    """The package of the module `home` counts as the user's code even where it is installed."""
    package = "convtune.solvers" if home.startswith("convtune.") else home.partition(".")[0]
    return _Walk(package).digest(value)


class _Walk:
    def __init__(self, package: str) -> None:
        self._package = package
        # It holds each object too, so that no id is used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def digest(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str):
            return ascii(value)
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if type(value) not in (tuple, frozenset, CodeType):
            if id(value) in self._seen:
                return f"#{self._seen[id(value)][0]}"
            self._seen[id(value)] = len(self._seen), value
        parts = [type(value).__name__, *map(self.digest, self._parts(value))]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in (tuple, list):
            return tuple(value)
        if type(value) is dict:
            return tuple(value.items())
        if isinstance(value, set | frozenset):
            return sorted(_Walk(self._package).digest(each) for each in value)
        if isinstance(value, CodeType):
            return _code_parts(value)
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return self._module_parts(value)
        if isinstance(value, type):
            if not self._is_own(value.__module__):
                return _library_name(value.__module__, value.__qualname__)
            return (value.__bases__, *_members(value))
        return _object_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        code, module = function.__code__, function.__globals__.get("__name__", "")
        if not self._is_own(module, code.co_filename):
            yield from _library_name(module, code.co_qualname)
            yield getattr(function, "__wrapped__", None)
            return
        yield from _code_parts(code, function.__doc__)
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        for operation, name, names in _references(code):
            if operation == "IMPORT_NAME":
                yield from self._imported(name, names, function.__globals__)
            elif not _is_dunder(name):
                yield function.__globals__.get(name)

    def _imported(self, name: str, names: Iterable[str], scope: dict[str, Any]) -> Iterator[object]:
        """A function's own imports are made now, so that what is digested is what will run."""
        package = scope.get("__package__")
        for base in filter(None, [name, package and f"{package}.{name}".rstrip(".")]):
            # Whatever goes wrong here does so again in the launch, which reports it.
            with suppress(Exception):
                top = importlib.util.find_spec(base.partition(".")[0])
                places = top and (top.submodule_search_locations or [str(top.origin)])
                if not places or not self._is_own(base, str(next(iter(places)))):
                    continue
                module = importlib.import_module(base)
                for submodule in (f"{base}.{each}" for each in names):
                    if hasattr(module, "__path__") and importlib.util.find_spec(submodule):
                        importlib.import_module(submodule)
                yield module

    def _module_parts(self, module: ModuleType) -> Iterable[object]:
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), "")
        if not file or not self._is_own(module.__name__, file):
            return _library_name(module.__name__, "")
        return [_file_content(file)] if file.endswith(".so") else _members(module)

    def _is_own(self, module: str, file: str | None = None) -> bool:
        if self._package and f"{module}.".startswith(f"{self._package}."):
            return True
        if module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
            return False
        file = file or getattr(sys.modules.get(module), "__file__", None)
        return file is None or is_users_file(file)


def _object_parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind.__module__.startswith("triton.") and hasattr(value, "fn"):
        configs = [str(each) for each in getattr(value, "configs", ())]
        return kind, value.fn, _syntax(getattr(value, "src", "")), configs
    if isinstance(value, ctypes.CDLL):
        return [_file_content(value._name)]
    if isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        # Its library is among the objects that it keeps alive.
        return getattr(value, "__name__", None), value._objects
    if isinstance(value, property):
        return [value.fget]
    if "__wrapped__" in dir(value):
        return kind, value.__wrapped__
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType):
        return value.__name__, value.__self__
    if value is os.environ:
        return ()
    # What pickle would keep of it. Of a lock or an open file, only the type counts.
    with suppress(Exception):
        if kind.__module__.startswith("torch") and hasattr(value, "data_ptr"):
            return str(value.dtype), value.detach().cpu().double().numpy()
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        return [tuple(part) if isinstance(part, Iterator) else part for part in reduced]
    return [kind]


@functools.cache
def _syntax(source: str) -> str:
    """Triton compiles this, and not the bytecode, which lacks annotations."""
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)


def _code_parts(code: CodeType, docstring: str | None = None) -> tuple[object, ...]:
    constants = tuple(None if each == docstring else each for each in code.co_consts)
    return code.co_code, code.co_names, code.co_exceptiontable, constants


@functools.cache
def _references(code: CodeType) -> list[tuple[str, str, tuple[str, ...]]]:
    """Each global that it or an inner function reads or imports, with that code's other names."""
    found = [
        (each.opname, each.argval, code.co_names)
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    ]
    for inner in code.co_consts:
        found += _references(inner) if isinstance(inner, CodeType) else []
    return list(dict.fromkeys(found))


def _members(owner: object) -> list[tuple[str, object]]:
    """Python's own entries are left out: a copy that was sent to a worker has other ones."""
    return [
        (name, value)
        for name, value in sorted(vars(owner).items())
        if name not in _BOOKKEEPING and (inspect.isfunction(value) or not _is_dunder(name))
    ]


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _library_name(module: str, name: str) -> tuple[str, ...]:
    """A patch release does not count."""
    package = sys.modules.get(module.partition(".")[0])
    return module, name, *str(getattr(package, "__version__", "")).split(".")[:2]


def _file_content(name: str | None) -> object:
    return Path(name).read_bytes() if name and Path(name).is_file() else name
