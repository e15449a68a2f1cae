"""`with_structured_output`: a whole, valid object or an error, never None and never a guess."""

from collections.abc import Callable
from typing import Any

from langchain_core.exceptions import ModelRefusalError, OutputParserException
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.utils.pydantic import is_basemodel_subclass

from toolwire.arguments import Unreadable, fit_to_schema, read_arguments
from toolwire.errors import UsageError
from toolwire.history.reading import invalid_calls
from toolwire.langchain.tools import bound_dict

_METHODS = ("function_calling", "json_schema", "json_mode")


class RefusedOutput(OutputParserException, ModelRefusalError):
    """The model declined to give the output."""

    def __init__(self, refusal: str, raw_message: AIMessage | None = None) -> None:
        super().__init__(f"The model refused: {refusal}", llm_output=refusal)
        self.raw_message = raw_message


def structured_output(
    model: BaseChatModel, schema: Any, *, method: str, include_raw: bool, strict: bool | None, **kwargs: Any
) -> Runnable[LanguageModelInput, Any]:
    if method not in _METHODS:
        raise UsageError(f"method is {method!r}; choose from {_METHODS}.")
    if schema is None and method != "json_mode":
        raise UsageError("with_structured_output needs a schema, unless method='json_mode'.")
    if isinstance(schema, dict) and "name" in schema and isinstance(schema.get("schema"), dict):
        schema = {"parameters" if key == "schema" else key: value for key, value in schema.items()}
    tool = bound_dict(schema, strict) if schema is not None else {"function": {}}
    function = dict(tool["function"])
    kwargs["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema}
    kwargs["hands_back"] = True  # A reply that stays unusable is a parsing error, not the model's.
    read: Callable[[AIMessage, dict[str, Any]], dict[str, Any]] = _from_content
    if method == "function_calling":
        choice: Any = {"type": "function", "function": {"name": function["name"]}}
        bound = model.bind_tools([tool], tool_choice=choice, **kwargs)
        read = _from_call
    elif method == "json_mode":
        bound = model.bind(response_format={"type": "json_object"}, **kwargs)
    else:
        described = {"schema" if key == "parameters" else key: value for key, value in function.items()}
        bound = model.bind(response_format={"type": "json_schema", "json_schema": described}, **kwargs)

    def parse(message: AIMessage) -> Any:
        if refusal := message.additional_kwargs.get("refusal"):
            raise RefusedOutput(refusal, message)
        values = read(message, function)
        if not (isinstance(schema, type) and is_basemodel_subclass(schema)):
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


def _from_call(message: AIMessage, function: dict[str, Any]) -> dict[str, Any]:
    for call in message.tool_calls:
        if call["name"] == function["name"]:
            return call["args"]
    if invalid := invalid_calls(message):
        raise OutputParserException(
            f"The model's output does not fit {function['name']}: {invalid[0].reason}.",
            llm_output=invalid[0].raw,
        )
    raise OutputParserException(
        f"The model did not call {function['name']}. It wrote {message.text[:200]!r}.",
        llm_output=message.text,
    )


def _from_content(message: AIMessage, function: dict[str, Any]) -> dict[str, Any]:
    try:
        values, _ = read_arguments(message.text)
    except Unreadable as reason:
        raise OutputParserException(
            f"The model's output is invalid: {reason}.", llm_output=message.text
        ) from None
    return fit_to_schema(values, function.get("parameters"))[0]
