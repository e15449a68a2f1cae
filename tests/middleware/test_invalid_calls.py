import pytest
from langchain.agents.middleware import after_model
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

import toolwire
from tests.hooks.support import HELLO, THREAD, broken_reply, echo, hand_built, texts
from toolwire import ChatToolwire, InvalidToolCallsError, UsageError
from toolwire.core.history.reading import invalid_calls
from toolwire.middleware import AnswerInvalidCalls
from toolwire.testing import ScriptedModel, call

VALID = {"name": "echo", "args": {"text": "whole"}, "id": "good"}


def answers(state):
    return [(m.tool_call_id, m.status) for m in state["messages"] if m.type == "tool"]


def test_the_model_hears_the_reason_and_is_asked_again(build, run):
    model = ScriptedModel([broken_reply(), call("echo", text="whole"), "done"])
    result = run(build(model, [echo], middleware=[AnswerInvalidCalls()]), HELLO)
    told = model.requests[1].messages[-1]
    assert told["tool_call_id"] == "bad"
    assert result["messages"][1].invalid_tool_calls[0]["error"].rstrip(".") in told["content"]
    assert texts(result) == ["hello", "", told["content"], "", "whole", "done"]


@pytest.mark.parametrize("form", [toolwire.create_agent, hand_built])
def test_the_third_in_a_row_raises_by_default(form, run):
    broken = [broken_reply(call_id=f"bad{n}") for n in range(5)]
    model = ScriptedModel([*broken[:2], call("echo", text="x"), *broken[2:], "unasked"])
    with pytest.raises(InvalidToolCallsError, match="3 replies in a row"):
        run(form(model, [echo]), HELLO)
    assert len(model.requests) == 6


def test_a_listed_one_takes_the_place_of_the_default(build):
    model = ScriptedModel([*(broken_reply(call_id=f"bad{n}") for n in range(4)), "done"])
    assert texts(build(model, [echo], middleware=[AnswerInvalidCalls(5)]).invoke(HELLO))[-1] == "done"
    with pytest.raises(UsageError, match="at least 1"):
        AnswerInvalidCalls(0)


def test_in_a_mixed_reply_the_valid_call_runs_and_hooks_find_the_reply_last(build, run):
    last = []
    peek = after_model(lambda state, runtime: last.append(state["messages"][-1].type), name="peek")
    model = ScriptedModel([broken_reply(VALID), "done"])
    result = run(build(model, [echo], middleware=[AnswerInvalidCalls(), peek]), HELLO)
    assert answers(result) == [("bad", "error"), ("good", "success")]
    assert result["messages"][1].invalid_tool_calls[0]["error"].rstrip(".") in texts(result)[2]
    assert texts(result)[2] in [message["content"] for message in model.requests[1].messages]
    assert last == ["ai", "ai"]


def test_an_invalid_call_beside_structured_output_is_answered(build):
    class City(BaseModel):
        name: str

    model = ScriptedModel([broken_reply({"name": "City", "args": {"name": "Oslo"}, "id": "good"})])
    result = build(model, [echo], middleware=[AnswerInvalidCalls()], response_format=City).invoke(HELLO)
    assert answers(result) == [("good", "success"), ("bad", "error")]


def test_a_call_without_an_id_is_given_one(build):
    model = GenericFakeChatModel(messages=iter([broken_reply(call_id=None), AIMessage("done")]))
    _, asked, answer, _ = build(model, middleware=[AnswerInvalidCalls()]).invoke(HELLO)["messages"]
    assert answer.tool_call_id == asked.invalid_tool_calls[0]["id"] is not None


def test_a_streamed_call_that_was_cut_off_never_runs(build):
    def stream(messages, tools):
        if len(messages) > 1:
            yield messages[-1]["content"]
            return
        delta = {
            "tool_calls": [{"index": 0, "id": "c", "function": {"name": "echo", "arguments": '{"text": "a'}}]
        }
        yield {"choices": [{"delta": delta, "finish_reason": "length"}]}

    agent = build(ChatToolwire.from_stream(stream, reask=0), [echo], middleware=[AnswerInvalidCalls()])
    *_, (_, streamed) = agent.stream(HELLO, stream_mode=["messages", "values"])
    assert answers(streamed) == [("c", "error")]
    assert texts(streamed) == texts(agent.invoke(HELLO))


def test_a_mixed_reply_that_ends_the_run_is_answered_in_the_next_turn(build):
    model = ScriptedModel([broken_reply({"name": "echo", "args": {"text": "x"}, "id": "good"}), "done"])
    direct = echo.model_copy(update={"return_direct": True})
    agent = build(model, [direct], middleware=[AnswerInvalidCalls()], checkpointer=InMemorySaver())
    assert texts(agent.invoke(HELLO, THREAD))[-1] == "x"
    messages = agent.invoke(HELLO, THREAD)["messages"]
    answers = {message.tool_call_id: message.text for message in messages if message.type == "tool"}
    assert answers["bad"] == invalid_calls(messages[1])[0].feedback
