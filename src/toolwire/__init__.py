"""Reliable tool calls from any model, and agent middleware in any LangGraph graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolwire.conversation import InvalidToolCall, ToolCall
    from toolwire.errors import (
        HistoryError,
        InvalidToolCallsError,
        LimitError,
        StreamError,
        ToolwireError,
        UsageError,
    )
    from toolwire.events import CallProgress, ReasoningDelta, TextDelta
    from toolwire.formats import format_for
    from toolwire.history.reading import message_field
    from toolwire.history.repair import Repair
    from toolwire.hooks import Hooks, create_agent
    from toolwire.langchain.chat import ChatToolwire
    from toolwire.langchain.configurable import init_chat_model
    from toolwire.langchain.messages import to_langchain
    from toolwire.langchain.routing import add_messages, route_tools
    from toolwire.limits import Limits
    from toolwire.protocols.chat import to_openai
    from toolwire.protocols.parser import StreamParser, aparse_stream, parse_stream
    from toolwire.providers import Provider
    from toolwire.reply import Reply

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

# Names load on first use, so that the core never pays for importing LangChain.
_MODULES = {
    "errors": "HistoryError InvalidToolCallsError LimitError StreamError ToolwireError UsageError",
    "events": "CallProgress ReasoningDelta TextDelta",
    "formats": "format_for",
    "hooks": "Hooks create_agent",
    "limits": "Limits",
    "langchain.chat": "ChatToolwire",
    "langchain.configurable": "init_chat_model",
    "langchain.routing": "add_messages route_tools",
    "conversation": "InvalidToolCall ToolCall",
    "protocols.chat": "to_openai",
    "langchain.messages": "to_langchain",
    "history.reading": "message_field",
    "history.repair": "Repair",
    "protocols.parser": "StreamParser aparse_stream parse_stream",
    "providers": "Provider",
    "reply": "Reply",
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
