"""Answers a repeated request without the model."""

import copy
import dataclasses
import hashlib
import json
import logging
import math
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, cast
from uuid import uuid4

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, convert_to_messages, message_to_dict, messages_from_dict
from langchain_core.runnables import RunnableBinding, ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.cache.base import BaseCache, FullKey
from langgraph.cache.redis import RedisCache
from langgraph.runtime import get_runtime
from pydantic import BaseModel

from toolwire.client.function import Function
from toolwire.client.target import UNKNOWN_CALLER, caller_digest
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import fresh_id
from toolwire.langchain.settings import Settings
from toolwire.middleware.messages import last_reply, stopped_short
from toolwire.middleware.screening import passes_screens
from toolwire.middleware.steps import BlockingCall, ModelWrapper, Steps

# What makes two requests to a model the same request.

_ID_FIELDS = frozenset({"id", "call_id", "tool_call_id", "tool_use_id"})
_ARGUMENT_FIELDS = frozenset({"args", "input", "arguments"})
_SENT_FIELDS = (
    *("type", "role", "name", "content", "additional_kwargs"),
    *("tool_calls", "invalid_tool_calls", "tool_call_id", "status"),
)
# Stored keys hold the module that ChatToolwire had in release 0.1.0.
_MODULES_IN_KEYS = {"toolwire.langchain.chat": "toolwire.models.chat"}
# The keys of `configurable` that LangGraph sets for each run, such as "__pregel_send" and "checkpoint_ns".
_PER_RUN_KEY = re.compile(r"__|checkpoint_|thread_id$|run_id$")
_instance_tokens: dict[int, str] = {}  # by address, since a model cannot be hashed


def request_key(request: ModelRequest[Any]) -> str:
    """A digest of all that decides the reply. Raises TypeError if some part has no stable form."""
    system = [request.system_message] if request.system_message else []
    return digest(
        {
            "agent": ensure_config()["metadata"].get("lc_agent_name"),  # a reply carries its agent's name
            "model": _model_identity(request.model),
            "settings": request.model_settings,
            "tools": [
                tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools
            ],
            "tool_choice": request.tool_choice,
            "response_format": _response_format(request.response_format),
            "messages": list(_history([*system, *request.messages])),
        }
    )


def run_settings() -> dict[str, Any]:
    """What the user's own code can read of its run, such as who is asking, without the run's own ids."""
    given = ensure_config()["configurable"]
    config = {key: value for key, value in given.items() if not _PER_RUN_KEY.match(key)}
    return {
        key: value for key, value in {"context": get_runtime().context, "config": config}.items() if value
    }


def is_users_function(model: object) -> bool:
    return isinstance(getattr(getattr(model, "bound", model), "source", None), Function)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_sortable(value), sort_keys=True, default=_plain).encode()).hexdigest()


def call_ids(message: object) -> list[str]:
    if not isinstance(message, AIMessage):
        return []
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
    return [call["id"] for call in calls if call["id"]]


def with_call_ids(value: Any, new_ids: Mapping[str, str]) -> Any:
    """A message's fields with its calls renamed, wherever a provider repeats their ids."""
    if isinstance(value, list):
        return [with_call_ids(item, new_ids) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {}
    for key, item in value.items():
        if key in _ID_FIELDS and isinstance(item, str):
            renamed[key] = new_ids.get(item, item)
        else:
            renamed[new_ids.get(key, key)] = item if key in _ARGUMENT_FIELDS else with_call_ids(item, new_ids)
    return renamed


def _history(messages: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Call ids are random, so each is replaced by its position: "3.0" is the first call of message 3."""
    places: dict[str, str] = {}
    for index, message in enumerate(convert_to_messages(messages)):
        places |= {call_id: f"{index}.{number}" for number, call_id in enumerate(call_ids(message))}
        fields = vars(message)
        yield with_call_ids({field: fields.get(field) for field in _SENT_FIELDS}, places)


def _model_identity(model: object) -> object:
    """What identifies a model in a cache key. Raises TypeError if that cannot be told."""
    if isinstance(model, RunnableBinding):
        return [_model_identity(model.bound), model.kwargs, model.config.get("configurable")]
    if not isinstance(model, BaseChatModel):
        raise TypeError(f"a {type(model).__name__} does not say which model it will call")
    # The identifying parameters often leave out the endpoint, which the serialised form has.
    serialised = _without_live_objects(dumpd(model)) if model.is_lc_serializable() else None
    identifying = model.asdict()
    if not serialised and identifying.keys() == {"_type"}:
        return _instance_token(model)
    # Callers with different API keys must not share entries. ChatToolwire's identifying parameters hold a
    # digest of its key. Other models leave their keys out of both forms, so the digest is made here.
    caller = identifying.get("caller", "") if isinstance(model, Settings) else caller_digest(model)
    if caller.startswith(UNKNOWN_CALLER):
        raise TypeError("the model's credentials come from a function, which may serve several callers")
    module = _MODULES_IN_KEYS.get(type(model).__module__, type(model).__module__)
    identity = [module, type(model).__qualname__, identifying, serialised]
    return [*identity, caller] if caller else identity


def _instance_token(model: BaseChatModel) -> str:
    """A model with no identifying parameters gets a random token, so it shares no entries."""
    if id(model) not in _instance_tokens:
        weakref.finalize(model, _instance_tokens.pop, id(model), None)
    return _instance_tokens.setdefault(id(model), uuid4().hex)


def _without_live_objects(serialised: dict[str, Any]) -> dict[str, Any]:
    """Leave out clients and the like, whose text holds an address that differs in every process."""
    return {
        name: value
        for name, value in serialised.get("kwargs", {}).items()
        if not (isinstance(value, dict) and value.get("type") == "not_implemented")
    }


def _response_format(form: Any) -> object:
    if form is None:
        return None
    if isinstance(form, ProviderStrategy):
        return form.to_model_kwargs()
    strategy = form
    if not isinstance(form, ToolStrategy):
        strategy = ToolStrategy(form.schema if isinstance(form, AutoStrategy) else form)
    # A schema with no title is given a random name, so the name is left out.
    schemas = [spec.json_schema for spec in strategy.schema_specs]
    return [type(form).__name__, schemas, strategy.tool_message_content]


def _sortable(value: Any) -> Any:
    """The value with each mapping's keys as strings, so that `json.dumps` can sort keys of mixed types."""
    if isinstance(value, Mapping):
        return {repr(key): _sortable(item) for key, item in value.items()}
    return [_sortable(item) for item in value] if isinstance(value, list | tuple) else value


def _plain(value: object) -> object:
    """A stable JSON form for a value that `json.dumps` cannot encode. Raises TypeError if it has none."""
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    # The text of these may hide a field, as that of a `SecretStr` or of `field(repr=False)` does.
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    if isinstance(value, BaseModel):
        return [type(value).__qualname__, _sortable(dict(value))]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return [type(value).__qualname__, _sortable(fields)]
    if " at 0x" in (text := repr(value)):
        # Memory addresses are reused, so two different objects could get the same key.
        raise TypeError(f"{text} is known only by its address")
    return text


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
        """Whether `handler` is the model call itself, with no wrapper in between. Warns if it is not."""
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
        key = None
        if scope is not None:
            # The cache's sync methods are used, in a thread, because RedisCache's async ones block.
            key, hit = yield BlockingCall(self._look_up, request, scope)
            if hit:
                return cast("ModelResponse[Any]", hit)
        response: ModelResponse[Any] = yield request
        if key and _is_worth_storing(response) and passes_screens(response):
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
            return key, _replayed(entry) if entry else None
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
    """A cache entry as a new response, with fresh ids and no usage. None if it cannot be rebuilt."""
    if type(entry["structured"]).__qualname__ != entry["structured_type"]:
        return None  # the cache's serialiser would not rebuild the class
    fresh = {old: fresh_id() for stored in messages_from_dict(entry["messages"]) for old in call_ids(stored)}
    messages = messages_from_dict(with_call_ids(entry["messages"], fresh))
    for message in messages:
        message.id = str(uuid4())
        if isinstance(message, AIMessage):
            message.usage_metadata = None
            for usage_key in ("token_usage", "cost"):
                message.response_metadata.pop(usage_key, None)
            message.response_metadata["cache_hit"] = True
    return ModelResponse(messages, entry["structured"])
