"""Answers a repeated request without the model."""

import copy
import logging
import math
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import uuid4

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, message_to_dict, messages_from_dict
from langgraph.cache.base import BaseCache, FullKey
from langgraph.cache.redis import RedisCache

from toolwire.core.errors import UsageError
from toolwire.core.history.repair import fresh_id
from toolwire.middleware.cache_key import (
    call_ids,
    digest,
    is_users_function,
    request_key,
    run_settings,
    with_call_ids,
)
from toolwire.middleware.messages import last_reply, stopped_short
from toolwire.middleware.screening import passes_screens
from toolwire.middleware.steps import BlockingCall, ModelWrapper, Steps

_logger = logging.getLogger(__name__)
# A change to the key or to the entry takes a new version, so that old entries are simply not found.
_NAMESPACE = ("toolwire", "responses-v1")
_LANGCHAINS_MODEL_CALLS = ("_execute_model_sync", "_execute_model_async")
_READ_FAILED = "Could not read the response cache: %r"
_WRITE_FAILED = "Could not write to the response cache: %r"


class ResponseCache(ModelWrapper):
    """Stores the model's replies, and gives a stored one when the same request comes again.

    A hit has fresh ids, no token usage and `response_metadata["cache_hit"]`. Its tool calls run anew.
    A cache that fails is logged, and the model is asked.

    toolwire runs it inside the other wrappers, wherever it is listed. In LangChain's `create_agent` it
    caches only as the last wrapper, since its key cannot cover what a later one changes.

    Args:
        cache: One of LangGraph's caches: `InMemoryCache`, `SqliteCache` or `RedisCache`.
        ttl: The lifetime of an entry, in seconds. By default entries never expire.
        scope: Who shares entries: a string, or a function of the request that returns one, such as
            `lambda request: request.runtime.context.user`. If that returns None, nothing is cached.
    """

    def __init__(
        self,
        cache: BaseCache[Any],
        *,
        ttl: float | timedelta | None = None,
        scope: str | Callable[[ModelRequest[Any]], object] = "",
    ) -> None:
        if not isinstance(cache, BaseCache):
            raise UsageError(f"{cache!r} is not a LangGraph cache. Take one from langgraph.cache.")
        seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if seconds is not None and seconds <= 0:
            raise UsageError(f"ttl has to be positive or None, not {ttl}.")
        if isinstance(cache, RedisCache):
            cache = copy.copy(cache)
            cache.redis = _LoggedRedis(cache.redis)
        self._cache = cache
        self._ttl = None if seconds is None else math.ceil(seconds)  # Redis takes whole seconds
        self._scope = scope

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return super().wrap_model_call(request, handler) if self._is_last(handler) else handler(request)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return await (
            super().awrap_model_call(request, handler) if self._is_last(handler) else handler(request)
        )

    def _is_last(self, handler: Callable[..., Any]) -> bool:
        is_langchains = getattr(handler, "__name__", "") in _LANGCHAINS_MODEL_CALLS
        if is_langchains or getattr(getattr(handler, "__self__", None), "leads_to_model", False):
            return True
        warnings.warn(
            f"{self.name} caches nothing, because a wrapper inside it may change the request. "
            "List it last, or use toolwire.create_agent.",
            stacklevel=1,
        )
        return False

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        scope = (yield BlockingCall(self._scope, request)) if callable(self._scope) else self._scope
        if self._scope == "" and is_users_function(request.model):  # It may answer by the run's context.
            scope = run_settings() or ""
        # The sync methods in a thread, because RedisCache's async ones block.
        key, hit = (None, None) if scope is None else (yield BlockingCall(self._look_up, request, scope))
        response: ModelResponse[Any] = hit or (yield request)
        if key and not hit and _is_worth_storing(response) and passes_screens(response):
            yield BlockingCall(self._store, key, response)
        return response

    def _look_up(
        self, request: ModelRequest[Any], scope: object
    ) -> tuple[FullKey | None, ModelResponse[Any] | None]:
        try:
            key = ((*_NAMESPACE, digest(scope)), request_key(request))
        except TypeError as error:
            _logger.warning("The request is not cached: %s", error)
            return None, None
        try:
            entry = self._cache.get([key]).get(key)
            return key, entry and _replayed(entry)
        except Exception as error:
            _logger.warning(_READ_FAILED, error)
            return key, None

    def _store(self, key: FullKey, response: ModelResponse[Any]) -> None:
        entry = {
            "messages": [message_to_dict(message) for message in response.result],
            "structured": response.structured_response,
            "structured_type": type(response.structured_response).__qualname__,
        }
        try:
            self._cache.set({key: (entry, self._ttl)})
        except Exception as error:
            _logger.warning(_WRITE_FAILED, error)


class _LoggedRedis:
    """A Redis client or pipeline that logs its errors, because LangGraph's `RedisCache` swallows them."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_client"), name)

    def pipeline(self, *args: Any, **options: Any) -> "_LoggedRedis":
        return _LoggedRedis(self._client.pipeline(*args, **options))

    def mget(self, *args: Any) -> Any:
        return _logged(_READ_FAILED, self._client.mget, *args)

    def execute(self, *args: Any) -> Any:
        return _logged(_WRITE_FAILED, self._client.execute, *args)


def _logged(warning: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        _logger.warning(warning, error)
        raise


def _is_worth_storing(response: ModelResponse[Any]) -> bool:
    reply, following = last_reply(response.result)
    if reply is None or reply.invalid_tool_calls or stopped_short(reply):
        return False
    if "failed_check" in reply.response_metadata or (following and response.structured_response is None):
        return False
    return bool(reply.text or reply.tool_calls)


def _replayed(entry: dict[str, Any]) -> ModelResponse[Any] | None:
    if type(entry["structured"]).__qualname__ != entry["structured_type"]:
        return None  # the cache's serialiser would not rebuild the class
    fresh = {old: fresh_id() for stored in messages_from_dict(entry["messages"]) for old in call_ids(stored)}
    messages = messages_from_dict(with_call_ids(entry["messages"], fresh))
    for message in messages:
        message.id = str(uuid4())
        if isinstance(message, AIMessage):
            message.usage_metadata = None
            for paid_for in ("token_usage", "cost"):
                message.response_metadata.pop(paid_for, None)
            message.response_metadata["cache_hit"] = True
    return ModelResponse(messages, entry["structured"])
