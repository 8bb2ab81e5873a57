"""Runs first in each interpreter under ``zerolink run`` or ``install()``, and calls ``install()`` when it is needed.

That is once the program has imported torch, or when it first makes a channel. Any sooner would import torch before the
program has set variables such as OMP_NUM_THREADS, and would add seconds to helpers that use neither.

The interpreter may be another environment's, and as old as 3.6. So this imports nothing of the package, and leaves
alone a program that would not find this very copy of it.
"""

import importlib
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any
else:
    Any = object

CONTEXTS = ("DefaultContext", "ForkContext", "SpawnContext", "ForkServerContext")
MAKERS = (
    *("Queue", "JoinableQueue", "SimpleQueue", "Pipe", "Pool"),
    *("Lock", "RLock", "Semaphore", "BoundedSemaphore", "Event", "Condition", "Barrier"),
    *("Value", "Array", "RawValue", "RawArray"),
)

_PACKAGE, _CONTEXT_MODULE = "zerolink_mp", "multiprocessing.context"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_MARK = "_zerolink_mp_watcher"  # on sys, because this file may run twice in a process, and not as a module


def _package_is_ours() -> bool:
    from importlib.util import find_spec

    spec = find_spec(_PACKAGE)
    if spec is None or spec.origin is None or find_spec("torch") is None:
        return False
    return os.path.samefile(os.path.dirname(spec.origin), os.path.dirname(os.path.dirname(_FOLDER)))


class _Watcher:
    """An import finder that finds nothing itself, and acts when certain imports have ended."""

    def __init__(self) -> None:
        self.waiting = True
        self.imports: list[str] = []  # of torch and the package, under way. Until they end, install() cannot be called

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self.waiting or name not in ("torch", _PACKAGE, _CONTEXT_MODULE):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)
                return spec
        return None

    def execute(self, loader: Any, module: Any) -> None:
        if module.__name__ == _CONTEXT_MODULE:
            loader.exec_module(module)
            self.stand_in(module)
            return
        self.imports.append(module.__name__)
        try:
            loader.exec_module(module)
        finally:
            self.imports.pop()
        self.install()

    def stand_in(self, context: Any) -> None:
        """Gives the contexts makers that install, and then call whichever maker is there."""

        def maker(cls: type, name: str) -> Any:
            def make(*arguments: Any, **keywords: Any) -> Any:
                self.install()
                found = getattr(cls, name)
                return (getattr(context.BaseContext, name) if found is make else found)(*arguments, **keywords)

            make.__name__ = name  # by which a bound method is pickled
            return make

        for cls in filter(None, (getattr(context, name, None) for name in CONTEXTS)):
            for name in MAKERS:
                setattr(cls, name, maker(cls, name))
        package = sys.modules["multiprocessing"]
        for name in MAKERS:
            if getattr(getattr(package, name, None), "__self__", None) is context._default_context:
                setattr(package, name, getattr(context._default_context, name))

    def install(self) -> None:
        if not self.waiting or self.imports:
            return
        self.waiting = False
        if _package_is_ours():
            importlib.import_module(f"{_PACKAGE}._install.switch").install()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.execute(self._loader, module)


def _watch() -> None:
    if hasattr(sys, _MARK):
        return
    watcher = _Watcher()
    setattr(sys, _MARK, watcher)
    if "torch" in sys.modules:
        watcher.install()
        return
    sys.meta_path.insert(0, watcher)
    if _CONTEXT_MODULE in sys.modules:
        watcher.stand_in(sys.modules[_CONTEXT_MODULE])


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first on its path, and the system or the user may have one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        _watch()
elif __name__ == "<run_path>":
    _watch()
