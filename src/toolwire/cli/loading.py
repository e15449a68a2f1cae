"""The user's own tools, middleware and models, from `FILE`, `MODULE` or either with `:NAME`."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import BaseTool, tool

from toolwire.core.errors import UsageError


def load_tools(places: list[str]) -> list[BaseTool]:
    """From each module, the first of: its list `tools`, its `@tool`s, its documented public functions."""
    found = [item for place in places for item in _load(place, "tools", _is_tool, _is_documented_function)]
    if wrong := [item for item in found if not (isinstance(item, BaseTool) or inspect.isfunction(item))]:
        raise UsageError(f"--tools found {wrong[0]!r:.80}, which is neither a tool nor a function.")
    return [item if isinstance(item, BaseTool) else tool(item) for item in found]


def load_middleware(places: list[str]) -> list[Any]:
    """From each module, the first of: its list `middleware`, its instances, one instance of each class."""
    found = [
        item for place in places for item in _load(place, "middleware", _is_middleware, _is_middleware_class)
    ]
    made = [item() if inspect.isclass(item) else item for item in found]
    if wrong := [item for item in made if not isinstance(item, AgentMiddleware)]:
        raise UsageError(f"--middleware found {wrong[0]!r:.80}, which is not an AgentMiddleware.")
    return made


def load_models(place: str) -> dict[str, Any]:
    """The module's dict `models`, or the one that is named."""
    location, name = _split_name(place)
    members = vars(_import(location))
    models = members.get(name) if name else members.get("models", members.get("MODELS"))
    if not isinstance(models, Mapping):
        raise UsageError(f'{location} needs a dict `{name or "models"}`: {{"name": ChatToolwire(...), ...}}.')
    return dict(models)


def _split_name(place: str) -> tuple[str, str]:
    """Split "tools.py:search" into the location and the name. The name is empty if none is given."""
    location, _, name = place.rpartition(":")
    # The colon in C:\tools.py does not start a name.
    return (location, name) if location and name.isidentifier() else (place, "")


def _load(place: str, what: str, *tests: Callable[[Any, ModuleType], bool]) -> list[Any]:
    """The objects that `place` names.

    With no `:NAME`, that is the module's list called `what`, or else the members that pass the first of
    `tests` that any member passes.
    """
    location, name = _split_name(place)
    module = _import(location)
    if name:
        if not hasattr(module, name):
            raise UsageError(f"{location} has no {name!r}.")
        chosen = getattr(module, name)
        return list(chosen) if isinstance(chosen, (list, tuple)) else [chosen]
    members = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    if isinstance(listed := members.get(what, members.get(what.upper())), (list, tuple)):
        return list(listed)
    for test in tests:
        if found := [value for value in members.values() if test(value, module)]:
            return found
    raise UsageError(
        f"{location} holds no {what}. Give it a list named `{what}`, or name one: {location}:NAME."
    )


@functools.cache
def _import(location: str) -> ModuleType:
    path = Path(location).expanduser()
    if path.suffix != ".py":
        sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(location)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot import {location!r} ({error}). Give a module or a .py file.") from error
    spec = importlib.util.spec_from_file_location(f"toolwire_user_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"There is no file {location}.")
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"{location} failed as it loaded: {type(error).__name__}: {error}") from error
    return module


def _is_tool(value: Any, module: ModuleType) -> bool:
    return isinstance(value, BaseTool)


def _is_documented_function(value: Any, module: ModuleType) -> bool:
    return inspect.isfunction(value) and value.__module__ == module.__name__ and bool(value.__doc__)


def _is_middleware(value: Any, module: ModuleType) -> bool:
    return isinstance(value, AgentMiddleware)


def _is_middleware_class(value: Any, module: ModuleType) -> bool:
    return (
        inspect.isclass(value) and issubclass(value, AgentMiddleware) and value.__module__ == module.__name__
    )
