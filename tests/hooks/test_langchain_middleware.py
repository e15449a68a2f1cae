"""LangChain's own middleware, together and unchanged, in a hand-built graph on a streaming function."""

import json

import pytest
from langchain.agents import middleware as stock
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.hooks.support import HELLO, THREAD, echo, hand_built, idle, texts
from toolwire import ChatToolwire


def streaming(*replies, requests=None):
    """A reply is text, an error, or the name and arguments of a call."""
    remaining = iter(enumerate(replies))

    def stream(messages, tools):
        if requests is not None:
            requests.append(messages)
        number, reply = next(remaining)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            yield from reply
            return
        function = {"name": reply[0], "arguments": json.dumps(reply[1])}
        delta = {"tool_calls": [{"index": 0, "id": f"call_{number}", "function": function}]}
        yield {"choices": [{"delta": delta, "finish_reason": "tool_calls"}]}

    return ChatToolwire.from_stream(stream)


def graph(model, middleware, tools=(echo,)):
    stack = [idle("first"), middleware, idle("last")]
    return hand_built(model, tools, middleware=stack, checkpointer=InMemorySaver(), strict=True)


def failing(times):
    errors = [OSError("down")] * times

    @tool
    def fetch() -> str:
        """Fetch it."""
        if errors:
            raise errors.pop()
        return "fetched"

    return fetch


ECHO = ("echo", {"text": "asked"})


@pytest.mark.parametrize(
    ("decision", "result"),
    [
        ({"type": "approve"}, "asked"),
        ({"type": "edit", "edited_action": {"name": "echo", "args": {"text": "edited"}}}, "edited"),
        ({"type": "reject", "message": "not today"}, "not today"),
    ],
)
def test_approval(run, decision, result):
    agent = graph(streaming(ECHO, "done"), stock.HumanInTheLoopMiddleware({"echo": True}))
    assert len(run(agent, HELLO, THREAD)["messages"]) == 2
    *_, answer, last = texts(run(agent, Command(resume={"decisions": [decision]}), THREAD))
    assert answer.endswith(result)
    assert last == "done"


def test_pii(run):
    requests = []
    agent = graph(
        streaming("to b@example.com", requests=requests), stock.PIIMiddleware("email", apply_to_output=True)
    )
    result = run(agent, {"messages": "from a@example.com"}, THREAD)
    assert texts(result) == ["from [REDACTED_EMAIL]", "to [REDACTED_EMAIL]"]
    assert "example" not in str(requests)


def test_todo_list(run):
    todos = [{"content": "write", "status": "pending"}]
    agent = graph(streaming(("write_todos", {"todos": todos}), "done"), stock.TodoListMiddleware())
    assert run(agent, HELLO, THREAD)["todos"] == todos


def test_summarization(run):
    summarise = stock.SummarizationMiddleware(
        streaming("the gist"), trigger=("messages", 4), keep=("messages", 1)
    )
    agent = graph(streaming("done"), summarise)
    history = [("user", "1"), ("ai", "2"), ("user", "3"), ("ai", "4"), ("user", "5")]
    summary, *rest = texts(run(agent, {"messages": history}, THREAD))
    assert "the gist" in summary
    assert rest == ["5", "done"]


def test_tool_retry(run):
    agent = graph(streaming(("fetch", {}), "done"), stock.ToolRetryMiddleware(initial_delay=0), [failing(2)])
    assert texts(run(agent, HELLO, THREAD))[2] == "fetched"


def test_tool_error(run):
    explain = stock.ToolErrorMiddleware(lambda error, request: f"it is {error}")
    assert (
        texts(run(graph(streaming(("fetch", {}), "done"), explain, [failing(1)]), HELLO, THREAD))[2]
        == "it is down"
    )


def test_model_fallback(run):
    agent = graph(streaming(OSError()), stock.ModelFallbackMiddleware(streaming("spare")))
    assert texts(run(agent, HELLO, THREAD)) == ["hello", "spare"]


def test_model_call_limit(run):
    agent = graph(streaming(ECHO, ECHO, ECHO), stock.ModelCallLimitMiddleware(run_limit=2))
    *earlier, last = texts(run(agent, HELLO, THREAD))
    assert earlier.count("asked") == 2
    assert "limit" in last


def test_tool_call_limit(run):
    agent = graph(streaming(ECHO, ECHO, "done"), stock.ToolCallLimitMiddleware(run_limit=1))
    assert [m.status for m in run(agent, HELLO, THREAD)["messages"] if m.type == "tool"] == [
        "success",
        "error",
    ]
