import json
from itertools import count

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    TracePolicy,
    after_model,
    before_model,
    omit_payload,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from rich.console import Console

from tests.hooks.support import HELLO, THREAD, echo, idle, middleware
from toolwire import Hooks
from toolwire.hooks import Trace, chain
from toolwire.hooks import trace as trace_module
from toolwire.testing import ScriptedModel, call


@before_model(can_jump_to=["end"])
def stop(state, runtime):
    return {"messages": [AIMessage("stop")], "jump_to": "end"} if len(state["messages"]) > 1 else None


@wrap_tool_call
def retry(request, handler):
    try:
        return handler(request)
    except OSError:
        return handler(request)


def stack(error="down"):
    errors = [OSError(error)]

    @wrap_tool_call
    def flaky(request, handler):
        if errors:
            raise errors.pop()
        return handler(request)

    return [stop, before_model(lambda state, runtime: None, name="log"), retry, flaky]


def agent(build, error="down"):
    return build(ScriptedModel([call("echo", text="x")]), [echo], middleware=stack(error))


def test_each_run_is_plain_data(build, run):
    trace = Trace()
    run(agent(build), HELLO, {"callbacks": [trace]})
    runs = json.loads(json.dumps(trace.runs))
    fields = ("middleware", "hook", "depth", "calls", "changed", "jump", "error")
    assert [tuple(run[field] for field in fields) for run in runs] == [
        ("stop", "before_model", 0, 0, [], None, None),
        ("log", "before_model", 0, 0, [], None, None),
        ("AnswerInvalidCalls", "wrap_model_call", 0, 1, [], None, None),
        ("LoopGuard", "wrap_model_call", 1, 1, [], None, None),
        ("retry", "wrap_tool_call", 0, 2, [], None, None),
        ("flaky", "wrap_tool_call", 1, 0, [], None, "OSError: down"),
        ("flaky", "wrap_tool_call", 1, 1, [], None, None),
        ("stop", "before_model", 0, 0, ["messages"], "end", None),
    ]
    assert runs[5]["parent"] == runs[6]["parent"] == runs[4]["id"]
    assert runs[4]["tool"] == "echo"
    assert runs[4]["node"] == "tools"


def test_a_wrappers_time_leaves_out_its_handler(build, monkeypatch):
    now = [0]
    for module in (chain, trace_module):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    costs = count(1)

    def spend(request, handler):
        now[0] += 10 ** next(costs)
        return handler(request)

    trace, model = Trace(), ScriptedModel([call("echo", text="x"), "done"])
    spenders = [wrap_tool_call(spend, name=name) for name in "ab"]
    build(model, [echo], middleware=spenders).invoke(HELLO, {"callbacks": [trace]})
    assert [run["seconds"] for run in trace.runs if run["tool"]] == [10, 100]


def test_a_pause_is_not_an_error(build):
    trace, approval = Trace(), HumanInTheLoopMiddleware({"echo": True})
    paused = build(
        ScriptedModel([call("echo", text="x")]), [echo], middleware=[approval], checkpointer=InMemorySaver()
    )
    paused.invoke(HELLO, THREAD | {"callbacks": [trace]})
    assert trace.runs[-1]["paused"] is True
    assert trace.runs[-1]["error"] is None


async def test_runs_arrive_live(build):
    heard = []
    config = {"callbacks": [Trace(heard.append, stream=True)]}
    parts = [part async for part in agent(build).astream(HELLO, config, stream_mode=["custom", "updates"])]
    assert [data["hook_run"] for _, data in parts if "hook_run" in data] == heard
    assert [mode for mode, _ in parts[:3]] == ["custom", "custom", "updates"]


def test_the_tree_shows_outside_text_as_text(build):
    trace, console = Trace(), Console(width=200, color_system=None)
    agent(build, "[red]\x1b[2J:smile:\n").invoke(HELLO, {"callbacks": [trace]})
    with console.capture() as shown:
        console.print(trace)
    lines = shown.get().splitlines()
    outer, inner = (next(line for line in lines if name in line) for name in ("retry.", "flaky."))
    assert inner.index("flaky") > outer.index("retry")
    assert inner.rstrip().endswith(r"OSError: [red]\x1b[2J:smile:\n")
    assert "changed messages  jumped to end" in lines[-1]


def spans(run, path=()):
    yield (*path, run.name), run
    for child in run.child_runs:
        yield from spans(child, (*path, run.name))


def test_a_tracer_gets_a_span_for_each_hook(build, run):
    tracer = RunCollectorCallbackHandler()
    run(agent(build), HELLO, {"callbacks": [tracer]})
    found = {path[1:]: span for path, span in spans(tracer.traced_runs[0])}
    assert found["hooks.before_model", "stop.before_model"].outputs == {
        "changed": ["messages"],
        "jump": "end",
    }
    assert ("tools", "retry.wrap_tool_call", "flaky.wrap_tool_call") in found
    assert (
        "model",
        "AnswerInvalidCalls.wrap_model_call",
        "LoopGuard.wrap_model_call",
        "ScriptedModel",
    ) in found


def test_a_shared_node_records_nothing_that_a_policy_hides(build):
    policy = TracePolicy(process_outputs=omit_payload)
    private = middleware(
        "private", trace_policy=policy, before_model=lambda *_, runtime: {"messages": "secret"}
    )
    tracer = RunCollectorCallbackHandler()
    build(ScriptedModel(["hi"]), middleware=[private, idle("other")]).invoke(HELLO, {"callbacks": [tracer]})
    recorded = [span.outputs for path, span in spans(tracer.traced_runs[0]) if "hooks.before_model" in path]
    assert len(recorded) == 3
    assert "secret" not in str(recorded)


def test_nothing_is_watched_for_langgraphs_own_streams(build, monkeypatch):
    monkeypatch.setattr(trace_module, "Watch", lambda *args, **kwargs: pytest.fail("nobody listens"))
    assert list(agent(build).stream(HELLO, stream_mode=["messages", "tools"]))


def test_the_order_is_printed_without_a_run():
    check = after_model(lambda state, runtime: None, name="check")
    assert Hooks([*stack(), HumanInTheLoopMiddleware({}), check]).order().splitlines() == [
        "before_model",
        "  stop  (node hooks.before_model, can jump to end)",
        "  log  (node hooks.before_model)",
        "wrap_model_call",
        "  AnswerInvalidCalls",
        "    LoopGuard",
        "after_model",
        "  check  (node check.after_model)",
        "  HumanInTheLoopMiddleware  (node HumanInTheLoopMiddleware.after_model)",
        "wrap_tool_call",
        "  retry",
        "    flaky",
        "      HumanInTheLoopMiddleware",
    ]
