"""`with_structured_output`: a whole, valid object or an error, never None and never a guess."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_core.exceptions import ModelRefusalError, OutputParserException
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.utils.pydantic import is_basemodel_subclass

from toolwire.client.model import Setup
from toolwire.client.request import read_answer
from toolwire.core.conversation import InvalidToolCall, Json, Tool
from toolwire.core.errors import UsageError
from toolwire.core.history.reading import invalid_calls
from toolwire.core.providers import UNKNOWN
from toolwire.core.providers.catalog import closed_maker_at, plain_name
from toolwire.core.providers.schemas import strict_schema
from toolwire.core.tools import read_tools
from toolwire.langchain.tools import bound_dict

_METHODS = ("function_calling", "json_schema", "json_mode")
# GPT-3.5, the first GPT-4 and its Turbo refuse a schema.
_BEFORE_SCHEMAS = re.compile(r"gpt-(3|4(-|$))")


class RefusedOutput(OutputParserException, ModelRefusalError):
    """The model declined to give the output."""

    def __init__(self, refusal: str, raw_message: AIMessage | None = None) -> None:
        super().__init__(f"The model refused: {refusal}", llm_output=refusal)
        self.raw_message = raw_message


def default_method(setup: Setup, model: str, profile: Mapping[str, Any]) -> str:
    """The method is "json_schema" where the server is known to enforce a schema."""
    provider, maker = setup.provider, closed_maker_at(setup.provider, model)
    is_prompted = setup.text_format.format and not setup.text_format.leaked
    # Anthropic accepts many schemas for a tool that it refuses as a response format.
    if is_prompted or maker == "anthropic" or not provider.takes_schema:
        return "function_calling"
    if maker == "openai":
        enforces = not _BEFORE_SCHEMAS.search(plain_name(model))
    else:
        enforces = (provider.self_hosted and provider.name != UNKNOWN.name) or bool(
            profile.get("structured_output")
        )
    return "json_schema" if enforces else "function_calling"


def structured_output(
    model: BaseChatModel,
    schema: Any,
    *,
    method: str,
    include_raw: bool,
    strict: bool | None,
    needs_strict: bool,
    **kwargs: Any,
) -> Runnable[LanguageModelInput, Any]:
    """`needs_strict` says that the server enforces only a schema that is marked as strict."""
    if method not in _METHODS:
        raise UsageError(f"method is {method!r}; choose from {_METHODS}.")
    if schema is None and method != "json_mode":
        raise UsageError("with_structured_output needs a schema, unless method='json_mode'.")
    if isinstance(schema, dict) and "name" in schema and isinstance(schema.get("schema"), dict):
        schema = {"parameters" if key == "schema" else key: value for key, value in schema.items()}
    tool = bound_dict(schema, strict) if schema is not None else {"function": {"name": "answer"}}
    [described] = read_tools([tool])
    is_pydantic = isinstance(schema, type) and is_basemodel_subclass(schema)
    kwargs["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema}
    kwargs["raise_on_failure"] = False  # A reply that stays unusable is a parsing error, not the model's.
    if method == "function_calling":
        choice: Any = {"type": "function", "function": {"name": described.name}}
        bound = model.bind_tools([tool], tool_choice=choice, **kwargs)
    elif method == "json_mode":
        bound = model.bind(response_format={"type": "json_object"}, answer_tool=tool, **kwargs)
    else:
        wanted = _as_format(tool["function"], is_strict=strict is None and needs_strict and is_pydantic)
        bound = model.bind(response_format=wanted, answer_tool=tool, **kwargs)
    read = _from_call if method == "function_calling" else _from_content

    def parse(message: AIMessage) -> Any:
        if refusal := message.additional_kwargs.get("refusal"):
            raise RefusedOutput(refusal, message)
        values = read(message, described)
        if not is_pydantic:
            return values
        try:
            return schema(**values)
        except ValueError as error:
            raise OutputParserException(
                f"The model's output does not fit {schema.__name__}: {error}"
            ) from error

    def parse_beside_raw(message: AIMessage) -> dict[str, Any]:
        try:
            return {"raw": message, "parsed": parse(message), "parsing_error": None}
        except OutputParserException as error:
            return {"raw": message, "parsed": None, "parsing_error": error}

    def parse_alone(message: AIMessage, config: RunnableConfig) -> Any:
        # LLMToolSelectorMiddleware has a fallback for a bad selection, which an error would skip.
        is_selection = config.get("metadata", {}).get("lc_source") == "tool_selection"
        return parse_beside_raw(message)["parsed"] if is_selection else parse(message)

    return bound | RunnableLambda(parse_beside_raw if include_raw else parse_alone)


def _as_format(function: Json, *, is_strict: bool) -> Json:
    wanted = {"schema" if key == "parameters" else key: value for key, value in function.items()}
    if is_strict and (closed := strict_schema(wanted["schema"])):
        wanted |= {"schema": closed, "strict": True}
    return {"type": "json_schema", "json_schema": wanted}


def _from_call(message: AIMessage, tool: Tool) -> Json:
    for call in message.tool_calls:
        if call["name"] == tool.name:
            return call["args"]
    if invalid := invalid_calls(message):
        raise OutputParserException(
            f"The model's output does not fit {tool.name}: {invalid[0].reason}.",
            llm_output=invalid[0].raw,
        )
    raise OutputParserException(
        f"The model did not call {tool.name}. It wrote {message.text[:200]!r}.",
        llm_output=message.text,
    )


def _from_content(message: AIMessage, tool: Tool) -> Json:
    answer = read_answer(message.text, tool)
    if isinstance(answer, InvalidToolCall):
        raise OutputParserException(
            f"The model's output is invalid: {answer.reason}.", llm_output=message.text
        )
    return answer.args
