"""The models behind the gateway, and which of them a request's name chooses."""

import asyncio
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

from toolwire.client.endpoint import Endpoint
from toolwire.client.http import in_own_thread
from toolwire.core.errors import UsageError
from toolwire.gateway.middleware import HookedModel
from toolwire.gateway.problems import Problem
from toolwire.gateway.writer import UNNAMED
from toolwire.hooks.plan import Middleware
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.settings import core_of

_DEFAULT_TIMEOUT = 600.0


class Upstream:
    """One model, with its own server, key and settings."""

    def __init__(self, model: ChatToolwire, middleware: Sequence[Middleware]) -> None:
        if not isinstance(model, ChatToolwire):
            raise UsageError(f"The gateway serves a ChatToolwire, not {type(model).__name__}.")
        # A server's status and retry delay go to the client, which has retries of its own.
        model = model if model.max_retries is not None else model.model_copy(update={"max_retries": 0})
        self.model = core_of(model)
        self.timeout = model.timeout or _DEFAULT_TIMEOUT
        self.hooked = HookedModel(model, middleware) if middleware else None


class Upstreams:
    """A lone model answers to any name.

    Attributes:
        any_model: Each request's name is passed on to the lone model's server.
    """

    def __init__(
        self,
        models: ChatToolwire | Mapping[str, ChatToolwire],
        middleware: Sequence[Middleware],
        any_model: bool,
    ) -> None:
        self.any_model = any_model
        self._is_lone = not isinstance(models, Mapping)
        named = models if isinstance(models, Mapping) else {"*": models}
        if not named or not all(isinstance(name, str) and name for name in named):
            raise UsageError('The gateway takes a model, or a dict of them by name: {"large": model, ...}.')
        if any_model and not self._is_lone:
            raise UsageError(
                "any_model passes names on to one server, so it cannot go with a dict of models."
            )
        self._by_name = {name: Upstream(model, middleware) for name, model in named.items()}
        self.longest_timeout = max(upstream.timeout for upstream in self._by_name.values())

    def chosen_by(self, name: str) -> Upstream:
        if self.any_model and not name:
            raise UsageError("`model` is missing.")
        for pattern, upstream in self._by_name.items():
            if name == pattern or fnmatchcase(name, pattern):  # A name such as "opus[1m]" is no glob.
                return upstream
        message = f"There is no model {name[:100]!r}. Choose from: {', '.join(self._by_name)}."
        raise Problem(404, message, "unknown_model", "model_not_found")

    async def names(self) -> list[str]:
        if not self._is_lone:
            return list(self._by_name)
        model = self._by_name["*"].model
        if not (self.any_model and isinstance(model.source, Endpoint)):
            return [model.name or UNNAMED]
        listed = await in_own_thread(partial(model.source.listed_models, asyncio.get_running_loop()))
        if not (isinstance(listed, dict) and "data" in listed):
            raise Problem(502, "The server behind the gateway did not list its models.", "server")
        return [entry["id"] for entry in listed["data"] or () if isinstance(entry, dict) and "id" in entry]
