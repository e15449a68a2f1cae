"""What tells one of the user's functions or models from every other, in cache keys."""

import hashlib
import inspect
import sys
import uuid
import weakref
from contextlib import suppress
from typing import Any

_TOKENS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(thing: Any) -> str:
    """The same in every process for a function defined at the top of a module.

    Closures, methods and objects can differ in state that cannot be seen, so theirs is random.
    """
    if not inspect.isfunction(thing):
        return uuid.uuid4().hex
    is_top_level = getattr(sys.modules.get(thing.__module__), thing.__qualname__, None) is thing
    if is_top_level and not thing.__closure__:
        with suppress(OSError):  # Typed at a prompt, it has no source.
            described = (
                inspect.getfile(thing),
                inspect.getsource(thing),
                thing.__defaults__,
                thing.__kwdefaults__,
            )
            return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
    return _TOKENS.setdefault(thing, uuid.uuid4().hex)
