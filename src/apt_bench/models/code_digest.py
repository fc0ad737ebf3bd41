"""A digest of what a user's network does, so that stored edits are not reused after it has changed.

It covers what can be reached from the module: attributes, hooks, classes, the bytecode of functions, the
globals that those name, and the source files that they come from or import.
"""

import ast
import dis
import hashlib
import importlib.util
import logging
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from apt_bench.runtime.files import file_digest, text_digest

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_DEEPEST = 100
"""Far below Python's recursion limit. An object of a library, such as a trainer, uses up a quarter of it."""


class CodeDigest:
    """`digest` is the same in every process for the same code, attributes and weights."""

    def __init__(self, network: nn.Module) -> None:
        self.graphs: set[str] = set()
        """The digests of the files that the network's ONNX Runtime sessions run."""
        self._files: set[Path] = set()
        self._known: dict[int, tuple[object, str]] = {}
        reached = self._of(network, 0)
        self.digest = text_digest(reached, *source_digests(self._files))

    def _of(self, value: object, depth: int) -> str:
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if depth > _DEEPEST:
            return "too deep"
        if id(value) not in self._known:
            self._known[id(value)] = value, "cycle"  # holding the value keeps its id from being reused
            self._known[id(value)] = value, text_digest(*self._parts(value, depth))
        return self._known[id(value)][1]

    def _parts(self, value: Any, depth: int) -> list[str]:
        def each(*parts: object, cost: int = 1) -> list[str]:
            return [self._of(part, depth + cost) for part in parts]

        if isinstance(value, Tensor | np.ndarray):
            return [_array_digest(value)]
        if isinstance(value, dict):
            return each(*value.keys(), *value.values())
        if isinstance(value, list | tuple):
            return each(*value)
        if isinstance(value, set | frozenset):
            return sorted(each(*value))
        if isinstance(value, CodeType):
            return [value.co_code.hex(), *each(value.co_names, value.co_consts)]
        if isinstance(value, FunctionType):
            return each(*self._function_parts(value))
        if isinstance(value, type):
            return each(*self._class_parts(value))
        if isinstance(value, ModuleType):
            self._add_file(vars(value))
            return [value.__name__]
        if isinstance(value, MethodType):
            return each(value.__func__, value.__self__)
        if isinstance(value, staticmethod | classmethod | property):
            return each(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, partial):
            return each(value.func, value.args, value.keywords)
        if isinstance(value, nn.Module):
            return each(type(value), _module_state(value))
        if type(value).__module__.startswith("onnxruntime") and hasattr(value, "_model_path"):
            self.graphs.add(graph := _graph_digest(value))
            return [graph]
        if isinstance(value, logging.Logger):  # it leads to every other logger of the process
            return []
        if state := getattr(value, "__dict__", None):
            return each(type(value)) + each(
                dict(state), cost=1 if _is_users_class(type(value)) else _DEEPEST // 4
            )
        slots = [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]
        return each(type(value), slots, re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)))

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        yield function.__qualname__
        for cell in function.__closure__ or ():  # a library's decorator keeps the user's function here
            with suppress(ValueError):  # an empty cell
                yield cell.cell_contents
        if not is_users_file(function.__code__.co_filename):
            return
        self._add_file(function.__globals__)
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        codes = list(_nested(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        imported = (
            op.argval for code in codes for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"
        )
        self._files.update(file for name in imported for file in _module_files(name))
        # For `helpers.blur`, the function in memory counts too: it may have been replaced, or not reloaded.
        scopes = [function.__globals__]
        for scope in scopes:
            for found in (scope[name] for name in names if name in scope):
                yield found
                is_new = isinstance(found, ModuleType) and all(vars(found) is not known for known in scopes)
                if is_new and _is_users_module(found):
                    scopes.append(vars(found))

    def _class_parts(self, kind: type) -> Iterator[object]:
        for base in kind.__mro__:
            yield base.__qualname__
            own, home = _is_users_class(base), sys.modules.get(base.__module__)
            # The layers of an installed package count as well, since that may be the user's own.
            if home and (own or (issubclass(base, nn.Module) and not base.__module__.startswith("torch."))):
                self._add_file(vars(home), installed_too=True)
            for name, member in list(vars(base).items()):
                if name.startswith("__annotate"):  # its closure holds the line that the class starts on
                    continue
                is_code = isinstance(member, FunctionType) and is_users_file(member.__code__.co_filename)
                # In a library's class, only a method that the user has replaced.
                if is_code or (own and not name.startswith(("__", "_abc_"))):
                    yield from (name, member)

    def _add_file(self, scope: Mapping[str, Any], installed_too: bool = False) -> None:
        """Not that of a script or a notebook, most of which has nothing to do with the network."""
        file = scope.get("__file__")
        if file and scope.get("__name__") != "__main__" and (installed_too or is_users_file(file)):
            self._files.add(Path(file))


def source_digests(files: Iterable[Path]) -> list[str]:
    """Of `files`, and of all that they import from outside installed packages, even inside a function."""
    pending, digests = list(files), {}
    while pending:
        file = pending.pop().resolve()
        if file not in digests and file.is_file() and not file.is_relative_to(_NOT_THE_USERS[1]):
            digests[file] = file_digest(file)
            if file.suffix == ".py" and is_users_file(str(file)):
                pending += _imported_files(file)
    return sorted(digests.values())


def _imported_files(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError, ValueError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name)
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if 0 < node.level <= len(file.parents) else None
            for alias in node.names:
                yield from _module_files(".".join(filter(None, (node.module, alias.name))), folder)


def _module_files(name: str, folder: Path | None = None) -> Iterator[Path]:
    """The user's files for `a`, `a.b` and `a.b.c`, without running them. A relative name has a `folder`."""
    path = [str(folder)] if folder else None
    for part in name.split("."):
        try:
            spec = PathFinder.find_spec(part, path) if path else importlib.util.find_spec(part)
        except ImportError, ValueError:
            return
        if spec is None or (spec.origin and not is_users_file(spec.origin)):
            return
        if spec.origin:
            yield Path(spec.origin)
        # Not the spec's own list, which for a folder without `__init__.py` assumes an imported parent.
        path = (
            [str(Path(parent, part)) for parent in path]
            if path
            else list(spec.submodule_search_locations or ())
        )
        if not path:
            return


def is_users_file(file: str) -> bool:
    """A notebook's cell, named such as `<ipython-input-1>`, is the user's too."""
    if file.startswith("<") or file in ("built-in", "frozen"):
        return file.startswith("<") and not file.startswith("<frozen")
    path = Path(file).resolve()
    return not (
        {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, _NOT_THE_USERS))
    )


def _is_users_module(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    file = vars(sys.modules.get(package, module)).get("__file__")
    return package == "__main__" or (is_users_file(file) if file else package not in sys.stdlib_module_names)


def _is_users_class(kind: type) -> bool:
    """A factory's file and its neighbours are in no list of modules once they have run."""
    home = sys.modules.get(str(kind.__module__).partition(".")[0])
    return home is None or _is_users_module(home)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _module_state(module: nn.Module) -> dict[str, object]:
    state = {key: value for key, value in sorted(vars(module).items()) if key != "training"}
    # Hooks are stored under numbers that count every hook of the process.
    hooks = {key: value for key, value in state.items() if "_hooks" in key and isinstance(value, dict)}
    return state | {key: list(value.values()) for key, value in hooks.items()}


def _array_digest(array: Tensor | np.ndarray[Any, Any]) -> str:
    if isinstance(array, Tensor):
        if array.is_meta or nn.parameter.is_lazy(array):
            return "no values"
        dense = (array.dequantize() if array.is_quantized else array).detach().to_dense().cpu()
        array = (dense.float() if dense.is_floating_point() else dense).numpy()
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return text_digest(array.shape, hashlib.sha256(content).hexdigest())


def _graph_digest(session: Any) -> str:
    if not session._model_path:
        return hashlib.sha256(session._model_bytes).hexdigest()
    # Exporters put large weights beside the graph, as in model.onnx.data.
    path = Path(session._model_path)
    files = (file for file in path.parent.iterdir() if file.name.startswith(path.name) and file.is_file())
    return text_digest(*sorted(map(file_digest, files)))
