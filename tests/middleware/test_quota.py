import pytest
from langchain.agents.middleware import after_model

from tests.hooks.support import HELLO, broken_reply, echo, texts
from toolwire import UsageError
from toolwire.middleware import MessageQuota
from toolwire.testing import ScriptedModel, call


def test_the_model_is_warned_and_then_no_longer_asked(build, run):
    model = ScriptedModel([call("echo", text="x")] * 9)
    quota = MessageQuota(max_messages=4, warn_at=3, reply="full", warning="hurry")
    result = run(build(model, [echo], middleware=[quota], system_prompt="be kind"), HELLO)
    assert texts(result) == ["hello", "", "x", "", "x", "full"]
    assert [request.messages[0]["content"] for request in model.requests] == ["be kind", "be kind\n\nhurry"]


def test_every_open_call_is_answered(build):
    again = after_model(lambda state, runtime: {"jump_to": "model"}, can_jump_to=["model"], name="again")
    model = ScriptedModel([broken_reply({"name": "echo", "args": {"text": "x"}, "id": "good"})])
    messages = build(model, [echo], middleware=[MessageQuota(2), again]).invoke(HELLO)["messages"]
    assert [(m.tool_call_id, m.status) for m in messages[2:-1]] == [("good", "error"), ("bad", "error")]


@pytest.mark.parametrize("options", [{"max_messages": 0}, {"max_messages": 5, "warn_at": 5}])
def test_bad_limits_are_refused(options):
    with pytest.raises(UsageError):
        MessageQuota(**options)
