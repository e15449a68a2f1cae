"""Where a LangChain message keeps what it has no field for. Stored in threads: only add to this.

additional_kwargs["reasoning_content"]   the reasoning
additional_kwargs["reasoning_details"]   as the provider sent them
additional_kwargs["toolwire"]
    "reasoning_field"   the field that the reasoning came in, unless "reasoning_content"
    "fields"            other fields of the provider's on the message
    "call_fields"       {call id: the provider's fields on that call}
    "reasons"           {call id: why that call is invalid}
response_metadata["repairs"]             {call id: [each slip that was mended]}
"""

from collections.abc import Mapping
from typing import Any

from toolwire.wire.calls import Call
from toolwire.wire.reply import Reply

NOTES = "toolwire"

# LangChain parses a chunk's arguments anew at every sum, and completes what is cut off. It gives up
# on a bracket that closes nothing, so an invalid call enters a stream behind this.
SPOILER = "] not runnable: "


def additional_kwargs(reply: Reply) -> dict[str, Any]:
    fields = dict(reply.provider_fields)
    calls: list[Call] = [*reply.tool_calls, *reply.invalid_tool_calls]
    kwargs = {
        "reasoning_content": reply.reasoning,
        "reasoning_details": fields.pop("reasoning_details", None),
        "refusal": fields.pop("refusal", None),
    }
    notes = {
        "reasoning_field": reply.reasoning_field != "reasoning_content" and reply.reasoning_field,
        "fields": fields,
        "call_fields": {call.id: dict(call.provider_fields) for call in calls if call.provider_fields},
        "reasons": {call.id: call.reason for call in reply.invalid_tool_calls},
    }
    return _filled({**kwargs, NOTES: _filled(notes)})


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
