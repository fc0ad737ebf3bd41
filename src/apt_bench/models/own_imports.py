"""Keeps the modules of one user's file apart from another's, since two checkouts have the same names."""

import sys
from collections import Counter
from contextlib import ContextDecorator
from pathlib import Path
from types import ModuleType

from torch import nn

from apt_bench.models.code_digest import is_users_file

_NEVER_HIDDEN = {*sys.stdlib_module_names, "__main__", "apt_bench", "torch"}


class OwnImports(ContextDecorator):
    """Inside it, a file finds its neighbours, the folders that it has put on `sys.path`, and their modules.

    Outside, all of those are gone. What the usual path provides, such as an installed library, is shared.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first, self._last = [str(folder)], list[str]()
        """Its entries of `sys.path`, before the usual ones and after them."""
        self._modules: dict[str, ModuleType] = {}
        self._rivals: set[str] = set()
        """The packages that the process has from elsewhere, and the file has its own version of."""
        self._depth = 0
        self.hide_rivals()

    @property
    def files(self) -> list[Path]:
        return [file for module in self._modules.values() if (file := _file(module))]

    def hide_rivals(self) -> bool:
        """Whether there are new ones, in which case the file may have run on the wrong code."""
        folders = [Path(entry) for entry in (*self._first, *self._last)]
        offered = (
            {path.stem for folder in folders for path in folder.glob("*")} - _NEVER_HIDDEN - self._rivals
        )
        found = set()
        for name, module in list(sys.modules.items()):
            if _package(name) in offered and (file := _file(module)):
                stems = [folder.joinpath(*name.split(".")) for folder in folders]
                own = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")))
                if next((path.resolve() for path in own if path.is_file()), file.resolve()) != file.resolve():
                    found.add(_package(name))
        if found:
            self._rivals |= found
            self._modules.clear()
        return bool(found)

    def attach(self, network: nn.Module) -> None:
        """For imports inside `forward`. The hooks are closures, so that copies of the network share them."""
        network.register_forward_pre_hook(lambda *_: self.__enter__(), prepend=True)
        network.register_forward_hook(lambda *_: self.__exit__(), always_call=True)

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        own = self._rivals | set(map(_package, self._modules))
        names = [name for name in sys.modules if _package(name) in own] if own else []
        self._hidden = {name: sys.modules.pop(name) for name in names}
        self._usual_modules, self._usual_path = set(sys.modules), list(sys.path)
        sys.modules.update(self._modules)
        sys.path[:] = [*self._first, *sys.path, *self._last]

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        ends = (index + 1 for index, entry in enumerate(sys.path) if entry in self._usual_path[-1:])
        end = max(ends, default=len(sys.path))
        added = Counter(sys.path[:end]) - Counter(self._usual_path)
        self._first, self._last = list(added), sys.path[end:]
        sys.path[:] = self._usual_path
        new = sys.modules.keys() - self._usual_modules
        own = self._rivals | set(map(_package, self._modules))
        unknown = new - own
        # A package that was there before, such as torch, may make up modules with any `__file__`.
        own |= {_package(name) for name in new if _package(name) in unknown and self._is_own(name)}
        self._modules = {name: sys.modules.pop(name) for name in new if _package(name) in own}
        sys.modules.update(self._hidden)

    def _is_own(self, name: str) -> bool:
        if not (file := _file(sys.modules[name])):
            return False
        depth = name.count(".") + (file.stem == "__init__")
        root = file.absolute().parents[min(depth, len(file.absolute().parents) - 1)].resolve()
        if root == self._folder:
            return True
        return is_users_file(str(file)) and all(root != Path(entry).resolve() for entry in self._usual_path)


def _package(name: str) -> str:
    return name.partition(".")[0]


def _file(module: ModuleType) -> Path | None:
    """From its dictionary, since asking a lazy module for an attribute would import more."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) else None
