import io
import json
import logging

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelFallbackMiddleware
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from starlette.testclient import TestClient

from tests.hooks.support import HELLO, THREAD, broken_reply, echo, texts
from tests.support.agents import graph_around
from toolwire import Hooks, UsageError
from toolwire.gateway import create_app
from toolwire.middleware import AnswerInvalidCalls, Audit
from toolwire.testing import ScriptedModel, call

USAGE = {"input_tokens": 7, "output_tokens": 2, "total_tokens": 9}


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_call_is_a_line_without_its_content(build, run, tmp_path):
    log = tmp_path / "audit.jsonl"
    cut_off = AIMessage("private", usage_metadata=USAGE, response_metadata={"finish_reason": "length"})
    model = ScriptedModel([broken_reply(), call("echo", text="private"), cut_off])
    agent = build(model, [echo], middleware=[AnswerInvalidCalls(), Audit(log)], checkpointer=InMemorySaver())
    run(agent, HELLO, THREAD)
    found = records(log.read_text())
    assert [(record["kind"], record["name"], record["outcome"]) for record in found] == [
        ("model", "scripted", "invalid_calls"),
        ("model", "scripted", "ok"),
        ("tool", "echo", "ok"),
        ("model", "scripted", "cut_off"),
    ]
    assert found[-1]["input_tokens"] == 7
    assert found[-1]["output_tokens"] == 2
    assert all(record["thread"] == "1" and record["seconds"] > 0 for record in found)
    assert "private" not in log.read_text()


def test_content_is_recorded_on_request_and_stays_on_its_line(build):
    log, text = io.StringIO(), "好\n\u2028\x1b\x9b"
    build(
        ScriptedModel([call("echo", text=text), "done"]), [echo], middleware=[Audit(log, content=True)]
    ).invoke(HELLO)
    _, tool, model = records(log.getvalue())
    assert tool["args"] == {"text": text}
    assert tool["text"] == text
    assert model["text"] == "done"
    assert log.getvalue().replace("\n", "").isprintable()


def test_an_error_is_logged_without_its_text(build, run, caplog):
    with caplog.at_level(logging.INFO, "toolwire.audit"), pytest.raises(KeyError):
        run(build(ScriptedModel([KeyError("private")]), middleware=[Audit()]), HELLO)
    (record,) = caplog.records
    assert record.audit["outcome"] == "error"
    assert record.audit["error"] == "KeyError"
    assert "private" not in caplog.text


def test_a_pause_is_not_an_error(build, run):
    log = io.StringIO()
    stack = [Audit(log), HumanInTheLoopMiddleware({"echo": True}, interrupt_mode="per_call")]
    agent = build(
        ScriptedModel([call("echo", text="x")]), [echo], middleware=stack, checkpointer=InMemorySaver()
    )
    assert "__interrupt__" in run(agent, HELLO, THREAD)
    assert records(log.getvalue())[-1]["outcome"] == "paused"


def test_a_log_that_cannot_be_written_loses_no_result(build, tmp_path, caplog):
    with pytest.raises(UsageError, match="Cannot write"):
        Audit(tmp_path / "missing" / "audit.jsonl")
    log = io.StringIO()
    log.close()
    assert texts(build(ScriptedModel(["hi"]), middleware=[Audit(log)]).invoke(HELLO))[-1] == "hi"
    assert "Could not write the audit record" in caplog.text


def outcomes(log):
    return [(record["name"], record["outcome"]) for record in map(json.loads, log.getvalue().splitlines())]


@pytest.mark.parametrize("audit_first", [True, False])
def test_each_model_that_failed_has_a_record_and_the_fallback_has_the_answer(build, run, audit_first):
    log = io.StringIO()
    down, also_down = (ScriptedModel([OSError("Down.")], model=name) for name in ("down", "also down"))
    middleware = [Audit(log), ModelFallbackMiddleware(also_down, ScriptedModel(["Hi."], model="spare"))]
    run(build(down, middleware=middleware[:: 1 if audit_first else -1]), {"messages": "Go."})
    assert outcomes(log) == [("down", "error"), ("also down", "error"), ("spare", "ok")]


def test_the_model_of_an_attached_node_is_named_and_not_its_side_model():
    log, main, side = (
        io.StringIO(),
        ScriptedModel(["Hi."], model="main"),
        ScriptedModel(["Title"], model="side"),
    )

    def chat(state):
        reply = main.invoke(state["messages"])
        side.invoke("Give it a title.")
        return {"messages": [reply]}

    builder = graph_around(chat, []).builder
    Hooks([Audit(log)]).attach(builder, model="model", tools="tools").compile().invoke({"messages": "Go."})
    assert outcomes(log) == [("main", "ok")]


def test_behind_the_gateway_the_fallback_has_the_answer_too():
    log, down = io.StringIO(), ScriptedModel([OSError("Down.")], model="down")
    app = create_app(
        down, middleware=[Audit(log), ModelFallbackMiddleware(ScriptedModel(["Hi."], model="spare"))]
    )
    with TestClient(app, base_url="http://localhost/v1") as client:
        client.post(
            "/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": "Go."}]}
        )
    assert outcomes(log) == [("down", "error"), ("spare", "ok")]
