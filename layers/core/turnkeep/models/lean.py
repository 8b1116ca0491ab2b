"""A quicker `import openai`, for a process that is ours alone.

Most of that import builds the classes of `openai.types`, which we never use: bodies are plain
JSON. Here the SDK's index packages load each name when it is first asked for.
"""

import importlib
import importlib.util
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Parents come first. Each `__init__` does nothing but import names from its modules.
_INDEXES = ("types", "types.shared", "types.shared_params", "types.chat", "types.responses", "lib")
_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*|.*)", re.MULTILINE)


def import_openai_lean() -> ModuleType:
    """Import openai with its types deferred; if the SDK has changed too much, import it whole.

    For Lambda entry points, before any thread starts. A library leaves its host's imports alone.
    """
    if "openai" not in sys.modules:
        try:
            _defer_indexes()
            importlib.import_module("openai")
            for index in _INDEXES:  # An import does this only for the packages that it loads.
                parent, _, child = f"openai.{index}".rpartition(".")
                setattr(sys.modules[parent], child, sys.modules[f"openai.{index}"])
        except (ImportError, AttributeError, NameError):
            for name in [name for name in sys.modules if name.partition(".")[0] == "openai"]:
                del sys.modules[name]
    return importlib.import_module("openai")


def defer_index(name: str) -> None:
    """Make a package whose `__init__` only imports names load each when it is first asked for."""
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec and isinstance(spec.loader, SourceFileLoader):
        sys.modules[name] = package = importlib.util.module_from_spec(spec)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, package)
        _load_on_demand(package, spec.loader)


def _defer_indexes() -> None:
    specs = {"openai": importlib.util.find_spec("openai")}
    for index in _INDEXES:
        name = f"openai.{index}"
        parent = specs[name.rpartition(".")[0]]
        spec = parent and PathFinder.find_spec(name, parent.submodule_search_locations)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            raise ImportError(name)
        specs[name] = spec
        sys.modules[name] = package = importlib.util.module_from_spec(spec)
        _load_on_demand(package, spec.loader)


def _load_on_demand(package: ModuleType, loader: SourceFileLoader) -> None:
    imports = _IMPORT.findall(loader.get_source(package.__name__) or "")

    def load(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        for module, names in imports:
            wanted = f" {name} as {name}," if " as " in names else f" {name},"
            if wanted in f" {names},":
                return getattr(importlib.import_module(module, package.__name__), name)
        if PathFinder.find_spec(name, package.__path__):
            return importlib.import_module(f".{name}", package.__name__)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = load
