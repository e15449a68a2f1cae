"""What makes two requests to a model the same request."""

import dataclasses
import hashlib
import json
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.runnables import RunnableBinding, ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.runtime import get_runtime
from pydantic import BaseModel

from toolwire.client.function import Function
from toolwire.client.target import UNKNOWN_CALLER, caller_digest
from toolwire.langchain.settings import Settings

_ID_FIELDS = frozenset({"id", "call_id", "tool_call_id", "tool_use_id"})
_ARGUMENT_FIELDS = frozenset({"args", "input", "arguments"})
_SENT_FIELDS = (
    *("type", "role", "name", "content", "additional_kwargs"),
    *("tool_calls", "invalid_tool_calls", "tool_call_id", "status"),
)
# Stored keys hold the module that ChatToolwire had in release 0.1.0.
_MODULES_IN_KEYS = {"toolwire.langchain.chat": "toolwire.models.chat"}
_OF_THE_RUN = re.compile(r"__|checkpoint_|thread_id$|run_id$")
_tokens: dict[int, str] = {}  # by address, since a model cannot be hashed


def request_key(request: ModelRequest[Any]) -> str:
    """A digest of all that decides the reply. Raises TypeError if some part has no stable form."""
    system = [request.system_message] if request.system_message else []
    return digest(
        {
            "agent": ensure_config()["metadata"].get("lc_agent_name"),  # a reply carries its agent's name
            "model": _model(request.model),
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
    config = {key: value for key, value in given.items() if not _OF_THE_RUN.match(key)}
    return {key: own for key, own in {"context": get_runtime().context, "config": config}.items() if own}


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


def _model(model: object) -> object:
    if isinstance(model, RunnableBinding):
        return [_model(model.bound), model.kwargs, model.config.get("configurable")]
    if not isinstance(model, BaseChatModel):
        raise TypeError(f"a {type(model).__name__} does not say which model it will call")
    # The identifying parameters often leave out the endpoint, which the serialised form has.
    serialised = _without_live_objects(dumpd(model)) if model.is_lc_serializable() else None
    identifying = model.asdict()
    if not serialised and identifying.keys() == {"_type"}:
        return _instance_token(model)
    # ChatToolwire names its caller itself. Other models leave their keys out of both forms.
    caller = identifying.get("caller", "") if isinstance(model, Settings) else caller_digest(model)
    if caller.startswith(UNKNOWN_CALLER):
        raise TypeError("the model's credentials come from a function, which may serve several callers")
    module = _MODULES_IN_KEYS.get(type(model).__module__, type(model).__module__)
    return [module, type(model).__qualname__, identifying, serialised, *filter(None, [caller])]


def _instance_token(model: BaseChatModel) -> str:
    """A model with no identifying parameters gets a random token, so it shares no entries."""
    if id(model) not in _tokens:
        weakref.finalize(model, _tokens.pop, id(model), None)
    return _tokens.setdefault(id(model), uuid4().hex)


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
    if isinstance(value, Mapping):
        return {repr(key): _sortable(item) for key, item in value.items()}
    return [_sortable(item) for item in value] if isinstance(value, list | tuple) else value


def _plain(value: object) -> object:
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
