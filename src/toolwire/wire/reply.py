"""One whole reply of a model."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from toolwire.wire.calls import InvalidToolCall, ToolCall, to_json
from toolwire.wire.content import with_thinking_part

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
        provider_fields: What else the provider sent on the message.
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    model: str = ""
    reasoning_field: str = "reasoning_content"
    provider_fields: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """An OpenAI assistant message.

        Invalid calls stand under `invalid_tool_calls`, where no tool loop finds them;
        `to_openai` replays and answers them.
        """
        content = self.content or (None if self.tool_calls else "")
        message: dict[str, Any] = {**self.provider_fields, "role": "assistant", "content": content}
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
        return message

    def to_message(self) -> "AIMessage":
        """A LangChain `AIMessage`, which `ToolNode` can run."""
        from toolwire.wire.langchain import reply_to_message

        return reply_to_message(self)
