"""One whole reply of a model, as `parse_stream` gives it."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolwire.core.conversation import (
    Call,
    InvalidToolCall,
    Json,
    Message,
    Origin,
    ToolCall,
    to_json,
)
from toolwire.core.history.content import NOTES, layout_notes, parts_in_order, with_thinking_part

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage


@dataclass(slots=True)
class Reply:
    """One whole reply of a model.

    Attributes:
        content: The answer's text.
        reasoning: The model's thinking.
        tool_calls: The calls that arrived whole.
        invalid_tool_calls: The calls that must not run.
        finish_reason: The server's own word for why it stopped; None if it gave none.
        usage: Token counts, in the shape of LangChain's `usage_metadata`.
        model: The model's name, as the server gave it.
        reasoning_field: The field that the reasoning came in, and goes back in.
        provider_fields: What else the provider sent on the message, such as a `refusal`.
        id: The server's id for the reply.
        metadata: `cost`, `citations`, `logprobs` and the server's own `token_usage`, where it sent them.
        layout: The order of the parts, with their signatures. Empty for the usual order.
        origin: The protocol and provider that the signatures belong to.
    """

    __module__ = "toolwire.reply"  # Its name in checkpoints: see stored_names.py.

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    model: str = ""
    reasoning_field: str = "reasoning_content"
    provider_fields: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    layout: list[dict[str, Any]] = field(default_factory=list)
    origin: Origin | None = None

    def to_dict(self) -> dict[str, Any]:
        """An OpenAI assistant message.

        Invalid calls stand under `invalid_tool_calls`, where no tool loop finds them; `to_openai` replays
        and answers them. Signed parts of another protocol stand under `toolwire`.
        """
        content = self.content or (None if self.tool_calls else "")
        message: Json = {**self.provider_fields, "role": "assistant", "content": content}
        if self.reasoning and self.reasoning_field == "content":
            message["content"] = with_thinking_part(self.reasoning, self.content)
        elif self.reasoning:
            message.setdefault(self.reasoning_field, self.reasoning)
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    **call.provider_fields,
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": to_json(call.args)},
                }
                for call in self.tool_calls
            ]
        if self.invalid_tool_calls:
            message["invalid_tool_calls"] = [
                {
                    **call.provider_fields,
                    "id": call.id,
                    "name": call.name,
                    "args": call.raw,
                    "error": call.reason,
                }
                for call in self.invalid_tool_calls
            ]
        kinds = {call.id: call.kind for call in self.invalid_tool_calls if call.kind != "unreadable"}
        notes = {"layout": self.layout, "origin": list(self.origin or ()), "kinds": kinds}
        if notes := {name: value for name, value in notes.items() if value}:
            message[NOTES] = notes
        return message

    def to_message(self) -> "AIMessage":
        """A LangChain `AIMessage`, which `ToolNode` can run."""
        # This is the core's only use of the LangChain layer. It is imported here so that the core loads
        # without it.
        message: AIMessage = import_module("toolwire.langchain.messages").to_ai_message(as_message(self))
        return message


def as_reply(message: Message) -> Reply:
    metadata = dict(message.metadata)
    return Reply(
        message.text,
        message.reasoning,
        message.tool_calls,
        message.invalid_calls,
        metadata.pop("finish_reason", None),
        message.usage,
        metadata.pop("model_name", ""),
        message.reasoning_field,
        message.provider_fields,
        metadata.pop("id", ""),
        metadata,
        layout_notes(message).get("layout", []),
        message.origin,
    )


def as_message(reply: Reply) -> Message:
    calls: list[Call] = [*reply.tool_calls, *reply.invalid_tool_calls]
    named = {"id": reply.id, "model_name": reply.model, "finish_reason": reply.finish_reason}
    return Message(
        "assistant",
        parts_in_order(reply.layout, reply.content, reply.reasoning, calls),
        reasoning_field=reply.reasoning_field,
        provider_fields=reply.provider_fields,
        origin=reply.origin,
        metadata={name: value for name, value in named.items() if value} | reply.metadata,
        usage=reply.usage,
    )
