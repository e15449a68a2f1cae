"""The module names under which toolwire's classes stand in checkpoints and pickles.

LangGraph stores a dataclass with the name of its module, and imports that name to read it back. So a name
that was ever stored has to stay importable, wherever its classes live now.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_HOME_OF = {
    "toolwire.conversation": "toolwire.core.conversation",
    "toolwire.errors": "toolwire.core.errors",
    "toolwire.events": "toolwire.core.events",
    "toolwire.history": "toolwire.core.history",
    "toolwire.history.repair": "toolwire.core.history.repair",
    "toolwire.limits": "toolwire.core.limits",
    "toolwire.providers": "toolwire.core.providers",
    "toolwire.providers.description": "toolwire.core.providers.description",
    "toolwire.reply": "toolwire.core.reply",
    "toolwire.wire": "toolwire.core",
    "toolwire.wire.calls": "toolwire.core.conversation",
    "toolwire.wire.pairing": "toolwire.core.history.repair",
    "toolwire.wire.providers": "toolwire.core.providers.description",
    "toolwire.wire.reply": "toolwire.core.reply",
}


def register_stored_names() -> None:
    """Makes each name importable. Its home is loaded only when a class is read from it."""
    for stored, home in _HOME_OF.items():
        module = sys.modules[stored] = ModuleType(stored)
        vars(module)["__getattr__"] = partial(_class_in, home)


def _class_in(home: str, name: str) -> Any:
    if not name[:1].isupper():  # Debuggers ask every module for names such as `__file__`.
        raise AttributeError(name)
    return getattr(import_module(home), name)
