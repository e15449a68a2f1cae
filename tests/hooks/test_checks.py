"""Each mistake is reported with the middleware, the hook and the fix."""

import pytest
from langchain.agents.middleware import (
    AgentMiddleware,
    ExtendedModelResponse,
    HumanInTheLoopMiddleware,
    after_agent,
    after_model,
    before_agent,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import END
from langgraph.types import Command

from tests.hooks.support import HELLO, echo, idle, middleware, texts
from toolwire import UsageError
from toolwire.hooks import HookWarning, pausing
from toolwire.testing import ScriptedModel, call

WHOLE_RUN = ["hello", "", "x", "done"]


def returning(decorator, result, **options):
    return decorator(lambda state, runtime: result, name="mine", **options)


def forgetting(decorator):
    return decorator(lambda request, handler: handler(request) and None, name="mine")


def with_command(request, handler):
    return ExtendedModelResponse(handler(request), Command(update={"typo": 1}))


AT_RUN_TIME = [
    (returning(before_model, {"typo": 1}), r"before_model returned the key 'typo'.*state_schema"),
    (returning(after_model, Command(update={"typo": 1})), r"after_model returned the key 'typo'"),
    (wrap_model_call(with_command, name="mine"), r"wrap_model_call returned the key 'typo'"),
    (
        returning(before_model, {"jump_to": "end"}),
        r"before_model jumped to 'end' without.*can_jump_to=\['end'\]",
    ),
    (returning(after_model, {"jump_to": "end"}), r"after_model jumped to 'end' without declaring it"),
    (
        returning(before_model, {"jump_to": "tools"}, can_jump_to=["end"]),
        r"before_model jumped to 'tools' without",
    ),
    (
        returning(before_model, {"jump_to": END}, can_jump_to=["end"]),
        r"before_model jumped to '__end__'.*'end'",
    ),
    (returning(before_agent, {"jump_to": "tools"}, can_jump_to=["tools"]), r"before_agent .* no call to run"),
    (returning(before_model, "end"), r"before_model returned a value of type str.*a dict"),
    (returning(after_model, AIMessage("x")), r"after_model returned a value of type AIMessage"),
    (returning(after_agent, [AIMessage("x")]), r"after_agent returned a value of type list"),
    (returning(before_model, Command(goto=END)), r"before_model returned Command\(goto.*jump_to"),
    (forgetting(wrap_model_call), r"wrap_model_call returned None.*handler\(request\)"),
    (forgetting(wrap_tool_call), r"wrap_tool_call returned None.*handler\(request\)"),
    (wrap_tool_call(lambda request, handler: AIMessage("x"), name="mine"), r"wrap_tool_call .* AIMessage"),
    (
        wrap_tool_call(lambda request, handler: ToolMessage("x", tool_call_id="old"), name="mine"),
        r"wrap_tool_call answered the call 'old'.*tool_call_id",
    ),
]


def agent_with(build, mistake, **options):
    careless = wrap_tool_call(swallow_errors)
    stack = [idle("first"), careless, mistake, idle("last")]
    return build(ScriptedModel([call("echo", text="x"), "done"]), [echo], middleware=stack, **options)


def swallow_errors(request, handler):
    try:
        return handler(request)
    except Exception:
        return "swallowed"


@pytest.mark.parametrize(("mistake", "message"), AT_RUN_TIME)
def test_a_mistake_warns_and_the_run_goes_on(build, run, mistake, message):
    with pytest.warns(HookWarning, match=rf"^mine\.{message}"):
        assert texts(run(agent_with(build, mistake), HELLO)) == WHOLE_RUN


@pytest.mark.parametrize(("mistake", "message"), AT_RUN_TIME)
def test_strict_raises(build, mistake, message):
    with pytest.raises(UsageError, match=rf"^mine\.{message}"):
        agent_with(build, mistake, strict=True).invoke(HELLO)


async def misnamed(self, state, runtime): ...


APPROVAL = HumanInTheLoopMiddleware({"echo": True})
AT_BUILD_TIME = [
    ([returning(before_model, None, can_jump_to=[END])], [echo], "the targets are"),
    ([returning(before_model, None, can_jump_to=["model"])], [echo], "first before_model hook"),
    ([returning(before_model, None, can_jump_to=["tools"])], [], "has no tools"),
    ([middleware("mine", before_model=misnamed)], [], "Name it abefore_model"),
]


@pytest.mark.parametrize(("stack", "tools", "message"), AT_BUILD_TIME)
def test_what_can_be_known_is_reported_at_build_time(build, stack, tools, message):
    with pytest.warns(HookWarning, match=rf"^mine\..*{message}") as caught:
        build(ScriptedModel(), tools, middleware=stack)
    assert ["tests" in warning.filename for warning in caught] == [True]
    with pytest.raises(UsageError, match=message):
        build(ScriptedModel(), tools, middleware=stack, strict=True)


@pytest.mark.parametrize(
    "stack",
    [
        [returning(after_model, None, can_jump_to=["tools"]), APPROVAL],
        [
            returning(before_model, None, can_jump_to=["tools"]),
            HumanInTheLoopMiddleware({"echo": True}, interrupt_mode="per_call"),
        ],
    ],
)
def test_a_jump_that_cannot_skip_approval_is_no_mistake(build, stack):
    assert "tools" in build(ScriptedModel(), [echo], middleware=stack, strict=True).nodes


def test_an_undeclared_jump_that_langchain_obeys_still_works(build):
    stack = [returning(after_model, {"jump_to": "end"}), idle("other")]
    agent = build(ScriptedModel([call("echo", text="x")]), [echo], middleware=stack)
    with pytest.warns(HookWarning, match="only while it is listed first"):
        assert texts(agent.invoke(HELLO)) == ["hello", ""]


def test_a_wrapper_with_no_answer_at_all_raises(build):
    agent = build(ScriptedModel(), middleware=[wrap_model_call(lambda request, handler: None, name="mine")])
    with pytest.raises(UsageError, match=r"mine\.wrap_model_call returned None and has no answer"):
        agent.invoke(HELLO)


@pytest.mark.parametrize("wrong", [AgentMiddleware, swallow_errors])
def test_what_is_not_a_middleware_is_refused(build, wrong):
    with pytest.raises(UsageError, match="is not an AgentMiddleware"):
        build(ScriptedModel(), middleware=[wrong])


def test_pausing_below_the_decorator_is_refused():
    with pytest.raises(UsageError, match="above LangChain's decorator"):
        pausing(swallow_errors)


@pytest.mark.parametrize("kind", [before_model, after_model])
def test_a_jump_that_would_skip_a_pause_of_the_users_own_is_refused(build, kind):
    review = pausing(after_model(lambda state, runtime: None, name="review"))
    with pytest.raises(UsageError, match="would skip the pause of review"):
        build(ScriptedModel(), [echo], middleware=[review, returning(kind, None, can_jump_to=["tools"])])
