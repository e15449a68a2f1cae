"""LangChain's middleware and toolwire's own, attached to an ordinary graph."""

import io
import json

import pytest
from langchain.agents import middleware as stock
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.hooks.graphs import STATES, support_graph
from tests.hooks.support import THREAD, broken_reply, echo, idle
from toolwire import Hooks
from toolwire import middleware as own
from toolwire.testing import ScriptedModel, call

ECHO = call("echo", text="asked")
EDIT = {"type": "edit", "edited_action": {"name": "echo", "args": {"text": "edited"}}}
APPROVE, REJECT = {"type": "approve"}, {"type": "reject", "message": "not today"}


@pytest.fixture(params=STATES)
def chat(request, run):
    class Chat:
        def __init__(self, middleware, replies, tools=(echo,)):
            self.model = ScriptedModel(replies)
            graph = support_graph(request.param, self.model, list(tools))
            hooks = Hooks([idle("first"), middleware, idle("last")], strict=True)
            self.graph = hooks.attach(graph, model="chat", tools="act").compile(InMemorySaver())

        def ask(self, question="hello", thread=THREAD):
            return self.send({"question": question}, thread)

        def send(self, given, thread=THREAD):
            self.state = run(self.graph, given, thread)
            return [message.text for message in self.state["history"]]

        def seen(self, number=-1):
            return [message["content"] for message in self.model.requests[number].messages]

    return Chat


@pytest.mark.parametrize(
    ("decision", "result"), [(APPROVE, "asked"), (EDIT, "edited"), (REJECT, "not today")]
)
def test_approval(chat, decision, result):
    talk = chat(stock.HumanInTheLoopMiddleware({"echo": True}), [ECHO, "done"])
    assert talk.ask() == ["hello", ""]
    _, _, answer, last = talk.send(Command(resume={"decisions": [decision]}))
    assert answer.endswith(result)
    assert last == "done"
    assert talk.state["report"] == "done"
    assert talk.state["turns"] == 2
    assert set(talk.state) == {"question", "history", "turns", "report"}


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_of_three_calls_only_the_approved_run_and_each_once(chat, mode):
    paid = []

    def pay(order: str) -> str:
        """Pay."""
        paid.append(order)
        return order

    approval = stock.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    talk = chat(approval, [[call("pay", order=order) for order in "abc"], "done"], [pay])
    talk.ask()
    if mode == "batched":
        talk.send(Command(resume={"decisions": [APPROVE, REJECT, APPROVE]}))
    while pauses := talk.state.get("__interrupt__"):
        talk.send(
            Command(resume={pauses[0].id: REJECT if pauses[0].value["args"]["order"] == "b" else APPROVE})
        )
    assert sorted(paid) == ["a", "c"]
    assert talk.state["report"] == "done"
    assert len(talk.state["history"]) == 6


def test_a_call_that_was_never_approved(chat):
    talk = chat(stock.HumanInTheLoopMiddleware({"echo": True}), [ECHO, "fine"])
    talk.ask()
    assert talk.ask("never mind")[2].startswith("Not run")


def test_pii(chat):
    talk = chat(stock.PIIMiddleware("email", apply_to_output=True), ["to b@example.com"])
    assert talk.ask("from a@example.com") == ["from [REDACTED_EMAIL]", "to [REDACTED_EMAIL]"]
    assert talk.seen() == ["own prompt", "from [REDACTED_EMAIL]"]
    assert talk.state["report"] == "to [REDACTED_EMAIL]"


def test_summarization(chat):
    summarise = stock.SummarizationMiddleware(
        ScriptedModel(["the gist"]), trigger=("messages", 5), keep=("messages", 1)
    )
    talk = chat(summarise, ["2", "4", "6"])
    summary, *rest = [talk.ask(question) for question in "135"][-1]
    assert "the gist" in summary
    assert rest == ["5", "6"]
    assert talk.seen() == ["own prompt", summary, "5"]


def test_tool_retry(chat):
    errors = [OSError("down")] * 2

    def fetch() -> str:
        """Fetch it."""
        if errors:
            raise errors.pop()
        return "fetched"

    assert (
        chat(stock.ToolRetryMiddleware(initial_delay=0), [call("fetch"), "done"], [fetch]).ask()[2]
        == "fetched"
    )


def test_model_fallback(chat):
    spare = ScriptedModel([ECHO])
    talk = chat(stock.ModelFallbackMiddleware(spare), [OSError("down"), "done"])
    assert talk.ask() == ["hello", "", "asked", "done"]
    assert talk.state["turns"] == 2
    assert spare.requests[0].messages == talk.model.requests[0].messages
    assert spare.requests[0].tools == talk.model.requests[0].tools


def test_model_call_limit(chat):
    talk = chat(stock.ModelCallLimitMiddleware(run_limit=2), [ECHO, ECHO, "next turn"])
    assert talk.ask().count("asked") == 2
    assert "limit" in talk.state["report"]
    assert talk.ask()[-1] == "next turn"


def test_tool_call_limit(chat):
    talk = chat(stock.ToolCallLimitMiddleware(run_limit=1), [[ECHO, ECHO], ECHO, "done"])
    assert talk.ask().count("asked") == 1
    assert talk.state["report"] == "done"


def test_todo_list(chat):
    todos = [{"content": "write", "status": "pending"}]
    talk = chat(
        stock.TodoListMiddleware(system_prompt="plan"), [[call("write_todos", todos=todos), ECHO], "done"]
    )
    assert talk.ask()[-2:] == ["asked", "done"]
    assert talk.graph.get_state(THREAD).values["todos"] == todos
    assert talk.seen()[0] == "own prompt\nplan"
    assert [tool["function"]["name"] for tool in talk.model.requests[0].tools] == ["echo", "write_todos"]


def test_word_guard(chat):
    talk = chat(own.WordGuard(["secret"], reply="no", output="mask"), ["a secret"])
    assert talk.ask("my secret") == ["[This message was withheld.]", "no"]
    assert talk.state["report"] == "no"
    assert talk.ask()[-1] == "a ***"


def test_message_quota(chat):
    talk = chat(own.MessageQuota(3, warn_at=1, reply="full", warning="hurry"), [ECHO])
    assert talk.ask()[-1] == "full"
    assert talk.seen()[0] == "own prompt\n\nhurry"


def test_response_cache(chat):
    talk = chat(own.ResponseCache(InMemoryCache()), ["one", "two"])
    given = [{"question": "hi"}, {"question": "hi"}, {"question": "hi", "report": "the node could read this"}]
    answers = [talk.send(state, {"configurable": {"thread_id": n}})[-1] for n, state in enumerate(given)]
    assert answers == ["one", "one", "two"]


def test_shortcut(chat):
    assert chat(own.Shortcut("/echo (?P<text>.+)", echo, direct=True), []).ask("/echo x")[2:] == ["x", "x"]


def test_reask(chat):
    talk = chat(own.Reask(lambda answer: None if answer.text.isdigit() else "digits"), ["four", "4"])
    assert talk.ask() == ["hello", "four", "digits", "4"]


def test_audit(chat):
    log = io.StringIO()
    chat(own.Audit(log), [ECHO, "done"]).ask()
    assert [json.loads(line)["kind"] for line in log.getvalue().splitlines()] == ["model", "tool", "model"]


def test_invalid_calls(chat):
    mixed = broken_reply({"name": "echo", "args": {"text": "whole"}, "id": "good"}, call_id="bad2")
    talk = chat(own.AnswerInvalidCalls(), [broken_reply(), mixed, "done"])
    history = talk.ask()
    assert [m.status for m in talk.state["history"] if m.type == "tool"] == ["error", "success", "error"]
    assert history[5] == history[2] == talk.seen()[-1]


def test_loop_guard(chat):
    talk = chat(own.LoopGuard(), [ECHO] * 9)
    with pytest.raises(own.ToolLoopError):
        talk.ask()
    assert "[Note:" in talk.seen()[-1]


def test_result_limit(chat):
    talk = chat(own.ResultLimit(10), [call("echo", text="x" * 1000), "done"])
    assert len(talk.ask()[2]) == 1000
    assert len(talk.seen()[-1]) < 200
