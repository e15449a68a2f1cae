"""Reliable tool calls from any model, and agent middleware in any LangGraph graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolwire.stored_names import register_stored_names

if TYPE_CHECKING:
    from toolwire.core.conversation import InvalidToolCall, ToolCall
    from toolwire.core.errors import (
        HistoryError,
        InvalidToolCallsError,
        LimitError,
        StreamError,
        ToolwireError,
        UsageError,
    )
    from toolwire.core.events import CallProgress, ReasoningDelta, TextDelta
    from toolwire.core.history.reading import message_field
    from toolwire.core.history.repair import Repair
    from toolwire.core.limits import Limits
    from toolwire.core.protocols.chat import to_openai
    from toolwire.core.protocols.parser import StreamParser, aparse_stream, parse_stream
    from toolwire.core.providers import Provider
    from toolwire.core.reply import Reply
    from toolwire.formats import format_for
    from toolwire.hooks import Hooks, create_agent
    from toolwire.langchain.by_name import init_chat_model
    from toolwire.langchain.chat import ChatToolwire
    from toolwire.langchain.messages import to_langchain
    from toolwire.langchain.routing import add_messages, route_tools

__all__ = [
    "CallProgress",
    "ChatToolwire",
    "HistoryError",
    "Hooks",
    "InvalidToolCall",
    "InvalidToolCallsError",
    "LimitError",
    "Limits",
    "Provider",
    "ReasoningDelta",
    "Repair",
    "Reply",
    "StreamError",
    "StreamParser",
    "TextDelta",
    "ToolCall",
    "ToolwireError",
    "UsageError",
    "add_messages",
    "aparse_stream",
    "create_agent",
    "format_for",
    "init_chat_model",
    "message_field",
    "parse_stream",
    "route_tools",
    "to_langchain",
    "to_openai",
]

register_stored_names()

# Names load on first use, so that the core never pays for importing LangChain.
_MODULES = {
    "core.errors": "HistoryError InvalidToolCallsError LimitError StreamError ToolwireError UsageError",
    "core.events": "CallProgress ReasoningDelta TextDelta",
    "formats": "format_for",
    "hooks": "Hooks create_agent",
    "core.limits": "Limits",
    "langchain.chat": "ChatToolwire",
    "langchain.by_name": "init_chat_model",
    "langchain.routing": "add_messages route_tools",
    "core.conversation": "InvalidToolCall ToolCall",
    "core.protocols.chat": "to_openai",
    "langchain.messages": "to_langchain",
    "core.history.reading": "message_field",
    "core.history.repair": "Repair",
    "core.protocols.parser": "StreamParser aparse_stream parse_stream",
    "core.providers": "Provider",
    "core.reply": "Reply",
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"toolwire.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'toolwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
