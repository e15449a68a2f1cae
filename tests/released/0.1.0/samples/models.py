from toolwire import ChatToolwire


def delete(path: str, depth: int = 1) -> None:
    """Delete a folder."""


def reply_to(arguments):
    def stream(messages, tools):
        call = {"index": 0, "id": "c1", "function": {"name": "delete", "arguments": arguments}}
        yield {"choices": [{"delta": {"tool_calls": [call]}}]}

    return ChatToolwire.from_stream(stream).bind_tools([delete]).invoke("Clean up.")


cut = reply_to('{"path": "/data')
assert not cut.tool_calls and "cut off" in cut.invalid_tool_calls[0]["error"]

mended = reply_to("{'path': '/data/tmp', 'depth': '3',}")
assert mended.tool_calls[0]["args"] == {"path": "/data/tmp", "depth": 3}
print(mended.response_metadata["repairs"])  # {call id: [each slip that was mended]}


from pydantic import BaseModel


class Place(BaseModel):
    """A place that the text names."""

    city: str


place = ChatToolwire(model="my-model").with_structured_output(Place).invoke("It rains in Oslo.")
assert place.city == "Oslo"
