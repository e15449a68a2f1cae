"""`attach` leaves the user's nodes, routers, commands and options working."""

import operator
import threading
from contextlib import nullcontext
from typing import Annotated, Literal, TypedDict

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ToolRetryMiddleware,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.managed import RemainingSteps
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from tests.hooks.graphs import DictState, ModelState, support_graph
from tests.hooks.support import HELLO, THREAD, echo, hand_built, idle, middleware, texts
from toolwire import Hooks, UsageError, create_agent
from toolwire.hooks import HookWarning, Trace
from toolwire.middleware import Audit, Shortcut, WordGuard
from toolwire.testing import ScriptedModel, call

ECHO = call("echo", text="x")
APPROVAL = HumanInTheLoopMiddleware({"echo": True})
ROUND = ["before_model", "chat", "after_model"]


def logger(log):
    kinds = ("before_agent", "before_model", "after_model", "after_agent")
    return middleware("log", **{k: lambda self, state, runtime, k=k: log.append(k) for k in kinds})


def asking(model, log=None, name="chat"):
    def chat(state):
        if log is not None:
            log.append(name)
        return {"messages": [model.invoke(state["messages"])]}

    return chat


def loop(chat, act=None, state=MessagesState, router=tools_condition, **options):
    graph = StateGraph(state)
    graph.add_node("chat", chat, **options).add_node("tools", act or ToolNode([echo]))
    return graph.add_edge(START, "chat").add_conditional_edges("chat", router).add_edge("tools", "chat")


def attach(graph, *stack, model="chat", tools="tools", llm=None, **options):
    return Hooks(stack, **options).attach(graph, model=model, tools=tools, llm=llm).compile(InMemorySaver())


def decide(*decisions):
    edit = {"type": "edit", "edited_action": {"name": "echo", "args": {"text": "edited"}}}
    return Command(resume={"decisions": [edit if kind == "edit" else {"type": kind} for kind in decisions]})


def test_the_builder_is_unchanged():
    graph = support_graph(DictState, ScriptedModel(["hi"]), [echo])
    before = repr(vars(graph))
    hooked = Hooks([idle("a"), APPROVAL]).attach(graph, model="chat", tools="act")
    hooked.set_node_defaults(retry_policy=RetryPolicy()).add_node("extra", lambda state: None).compile()
    assert repr(vars(graph)) == before


def test_the_drawing_shows_the_hooks_around_the_loop():
    graph = attach(support_graph(ModelState, ScriptedModel(), [echo]), idle("a"), idle("b"), tools="act")
    assert {(edge.source, edge.target) for edge in graph.get_graph().edges} == {
        (START, "prepare"),
        ("prepare", "hooks.before_agent"),
        ("hooks.before_agent", "hooks.before_model"),
        ("hooks.before_model", "chat"),
        ("chat", "hooks.after_model"),
        ("hooks.after_model", "act"),
        ("hooks.after_model", "hooks.before_model"),
        ("hooks.after_model", "hooks.after_agent"),
        ("act", "hooks.before_model"),
        ("hooks.after_agent", "finish"),
        ("finish", END),
    }


def test_hooks_see_a_dict_with_defaults_and_the_trace_sees_them(run):
    seen, trace = [], Trace()
    look = before_model(lambda state, runtime: seen.append(state), name="look")
    graph = attach(support_graph(ModelState, ScriptedModel(["hi"]), [echo]), look, tools="act")
    run(graph, {"question": "q"}, THREAD | {"callbacks": [trace]})
    assert seen == [{"question": "q", "turns": 0, "report": "", "messages": seen[0]["messages"]}]
    assert [(r["middleware"], r["node"]) for r in trace.runs] == [
        ("look", "look.before_model"),
        ("AnswerInvalidCalls", "chat"),
        ("LoopGuard", "chat"),
    ]


async def test_tokens_and_updates_stream_under_the_nodes_name():
    graph = attach(loop(asking(ScriptedModel(["one two", "three"]))), idle("a"))
    events = list(graph.stream(HELLO, THREAD, stream_mode=["messages", "updates"]))
    assert [
        (e[0].text, e[1]["langgraph_node"]) for mode, e in events if mode == "messages" and e[0].text
    ] == [
        ("one", "chat"),
        (" two", "chat"),
    ]
    assert [list(e["chat"]) for mode, e in events if mode == "updates" and "chat" in e] == [["messages"]]
    chunks = [
        e["data"]["chunk"]
        async for e in graph.astream_events(HELLO, THREAD)
        if e["event"] == "on_chat_model_stream"
    ]
    assert "".join(chunk.text for chunk in chunks) == "three"


@pytest.mark.parametrize("ending", ["short", "long"])
def test_routers_without_a_path_map_and_nodes_inside_the_loop(run, ending):
    log = []
    graph = StateGraph(MessagesState)
    for name in ("prepare", "tidy", "short", "long"):
        graph.add_node(name, lambda state, name=name: log.append(name))
    graph.add_node("chat", asking(ScriptedModel([ECHO, ending]), log)).add_node("tools", ToolNode([echo]))
    graph.add_edge(START, "prepare").add_conditional_edges("prepare", lambda state: "chat")
    graph.add_conditional_edges("chat", lambda state: state["messages"][-1].text or "tools")
    graph.add_edge("tools", "tidy").add_edge("tidy", "chat")
    run(attach(graph, logger(log)), HELLO, THREAD)
    assert log == ["prepare", "before_agent", *ROUND, "tidy", *ROUND, "after_agent", ending]


@pytest.mark.parametrize(
    ("decision", "result"), [("approve", "x"), ("edit", "edited"), ("reject", "requests it.")]
)
def test_a_graph_of_commands_and_functions(run, decision, result):
    log, model = [], ScriptedModel([ECHO, "draft", "final"])

    def chat(state):
        log.append("chat")
        reply = model.invoke(state["messages"])
        return Command(update={"messages": [reply]}, goto="tools" if reply.tool_calls else "review")

    def act(state) -> Command[Literal["chat"]]:
        results = [echo.invoke(made) for made in state["messages"][-1].tool_calls]
        return Command(update={"messages": results}, goto="chat")

    def review(state):
        return Command(goto="chat" if state["messages"][-1].text == "draft" else END)

    graph = StateGraph(MessagesState).add_node(chat).add_node("tools", act)
    graph.add_node(review, destinations=("chat", END))
    agent = attach(graph.add_edge(START, "chat"), APPROVAL, logger(log))
    run(agent, HELLO, THREAD)
    _, _, answer, *rest = texts(run(agent, decide(decision), THREAD))
    assert answer.endswith(result) is True
    assert rest == ["draft", "final"]
    assert log == ["before_agent", *ROUND * 3, "after_agent"]


@pytest.mark.parametrize(
    ("payload", "node"),
    [
        (lambda made, state: [made], ToolNode([echo])),
        (
            lambda made, state: {"__type": "tool_call_with_context", "tool_call": made, "state": state},
            ToolNode([echo]),
        ),
        (lambda made, state: made, lambda made: {"messages": [echo.invoke(made)]}),
        (lambda made, state: {"call": made}, lambda job: {"messages": [echo.invoke(job["call"])]}),
    ],
)
@pytest.mark.parametrize("by_command", [False, True])
def test_calls_that_are_sent_one_by_one_obey_the_decisions(run, payload, node, by_command):
    model = ScriptedModel([[ECHO, ECHO, ECHO], "done"])

    def sends(state):
        return [Send("tools", payload(made, state)) for made in state["messages"][-1].tool_calls] or END

    def chat(state):
        update = asking(model)(state)
        return Command(update=update, goto=sends(update)) if by_command else update

    agent = attach(loop(chat, node, router=(lambda state: END) if by_command else sends), APPROVAL)
    run(agent, HELLO, THREAD)
    results = texts(run(agent, decide("reject", "edit", "approve"), THREAD))[2:]
    assert [text.split()[-1] for text in results] == ["it.", "edited", "x", "done"]


def test_a_history_without_a_reducer_and_nodes_that_return_the_whole_state(run):
    class State(BaseModel):
        log: list[AnyMessage] = []
        tags: list[str] = []
        calls: int = 0

    model = ScriptedModel([[ECHO, ECHO, ECHO], "done"])

    def chat(state):
        state.log.append(model.invoke(state.log))
        return state

    def act(state):
        results = [echo.invoke(made) for made in state.log[-1].tool_calls]
        return {"log": state.log + results, "calls": state.calls + len(results)}

    shout = wrap_model_call(
        lambda request, handler: handler(request.override(messages=[HumanMessage("!")])), name="shout"
    )
    agent = attach(loop(chat, act, State, lambda state: tools_condition(state, "log")), APPROVAL, shout)
    run(agent, {"log": [HumanMessage("hello")]}, THREAD)
    result = run(agent, decide("approve", "reject", "approve"), THREAD)
    assert [message.text[:5] for message in result["log"]] == ["hello", "", "User ", "x", "x", "done"]
    assert result["calls"] == 2
    assert len(result["log"][1].tool_calls) == 3
    assert model.requests[1].messages == [{"role": "user", "content": "!"}]


def test_a_history_of_plain_dicts_stays_one():
    class State(TypedDict):
        turns: Annotated[list, operator.add]

    def chat(state):
        return {"turns": [{"role": "assistant", "content": state["turns"][-1]["content"] + "!"}]}

    graph = StateGraph(State).add_node(chat).add_edge(START, "chat")
    result = attach(graph, WordGuard(["secret"]), tools=None).invoke(
        {"turns": [{"role": "user", "content": "hi"}]}, THREAD
    )
    assert result["turns"][1] == {"role": "assistant", "content": "hi!"}


def test_a_tool_gets_the_graphs_own_state_and_its_command_works(run):
    def finish_now(runtime: ToolRuntime[None, ModelState]) -> Command:
        """Finish."""
        assert isinstance(runtime.state, ModelState)
        result = ToolMessage(
            str(len(runtime.state.history[-1].tool_calls)), tool_call_id=runtime.tool_call_id
        )
        return Command(update={"history": [result], "turns": 10}, goto="finish")

    graph = support_graph(ModelState, ScriptedModel([[ECHO, call("finish_now")]]), [echo, finish_now])
    graph.edges.remove(("act", "chat"))
    log, passing = [], wrap_tool_call(lambda request, handler: handler(request), name="passing")
    result = run(attach(graph, passing, logger(log), tools="act"), {"question": "q"}, THREAD)
    assert result["report"] == "2"
    assert result["turns"] == 11
    assert log.count("after_agent") == 1


def test_node_options_and_managed_values_work(run):
    class State(MessagesState):
        remaining_steps: RemainingSteps

    model, log = ScriptedModel([ConnectionError(), "hi", KeyError()]), []

    def chat(state, config, runtime):
        assert (state["remaining_steps"] > 0) is True
        assert config["metadata"]["team"] == "a"
        assert runtime.context == "ada"
        return asking(model)(state)

    def apologise(state):
        assert set(state) == {"messages", "remaining_steps"}
        return {"messages": [AIMessage("sorry")]}

    retry = RetryPolicy(initial_interval=0, jitter=False)
    graph = loop(chat, state=State, retry_policy=retry, metadata={"team": "a"}, error_handler=apologise)
    agent = attach(graph, logger(log), ModelCallLimitMiddleware(run_limit=9))
    assert texts(run(agent, HELLO, THREAD, context="ada"))[-1] == "hi"
    assert texts(run(agent, HELLO, THREAD, context="ada"))[-1] == "sorry"
    assert log.count("after_agent") == 2


def test_a_subgraph_stays_visible_and_can_lead_to_the_model(run):
    def hand_over(state):
        return Command(graph=Command.PARENT, goto="chat", update={"messages": [interrupt("text?")]})

    inner = StateGraph(MessagesState).add_node(hand_over).add_edge(START, "hand_over").compile()
    log = []
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    agent = attach(graph.add_node("chat", asking(ScriptedModel(["hi"]), log)), logger(log), tools=None)
    run(agent, HELLO, THREAD)
    assert agent.get_state(THREAD, subgraphs=True).tasks[0].state.next == ("hand_over",)
    assert texts(run(agent, Command(resume="more"), THREAD)) == ["hello", "more", "hi"]
    assert log == ["before_agent", *ROUND, "after_agent"]


def test_joins_before_and_after_the_model(run):
    log = []
    graph = StateGraph(MessagesState).add_node("chat", asking(ScriptedModel(["hi"]), log))
    for name in ("a", "b", "report"):
        graph.add_node(name, lambda state, name=name: log.append(name))
    graph.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "chat").add_edge(
        ["a", "chat"], "report"
    )
    run(attach(graph, logger(log), tools=None), HELLO, THREAD)
    assert log[0] == "before_agent"
    assert sorted(log[1:3]) == ["a", "b"]
    assert log[3:6] == ROUND
    assert sorted(log[6:]) == ["after_agent", "report"]


def test_the_hooks_of_a_deferred_model_node_wait_with_it():
    log = []
    graph = StateGraph(MessagesState).add_node("chat", asking(ScriptedModel(["hi"]), log), defer=True)
    for name in "abc":
        graph.add_node(name, lambda state: None)
    graph.add_edge(START, "a").add_edge("a", "chat").add_edge("a", "b").add_edge("b", "c").add_edge(
        "c", "chat"
    )
    attach(graph, logger(log), tools=None).invoke(HELLO, THREAD)
    assert log == ["before_agent", *ROUND, "after_agent"]


def two_models(log=None):
    graph = StateGraph(MessagesState)
    graph.add_node("plan", asking(ScriptedModel([ECHO, "planned"]), log, "plan"))
    graph.add_node("chat", asking(ScriptedModel(["written"]), log)).add_node("tools", ToolNode([echo]))
    graph.add_conditional_edges("plan", tools_condition, {"tools": "tools", END: "chat"})
    return graph.add_edge(START, "plan").add_edge("tools", "plan")


def test_several_model_nodes_share_one_run(run):
    log = []
    agent = attach(two_models(log), APPROVAL, logger(log), model=["chat", "plan"])
    run(agent, HELLO, THREAD)
    assert texts(run(agent, decide("reject"), THREAD))[-2:] == ["planned", "written"]
    assert log == ["before_agent", *["before_model", "plan", "after_model"] * 2, *ROUND, "after_agent"]


def test_a_jump_to_end_asks_no_other_model(run):
    agent = attach(two_models(), WordGuard(["hello"], reply="no"), model=["plan", "chat"])
    assert texts(run(agent, HELLO, THREAD))[1:] == ["no"]


def test_parallel_model_nodes_are_refused_if_hooks_read_the_reply():
    with pytest.raises(UsageError, match="in parallel"):
        attach(two_models().add_edge(START, "chat"), APPROVAL, model=["plan", "chat"]).invoke(HELLO, THREAD)


def test_a_send_to_the_model_node_works_and_names_what_hooks_miss(run):
    graph = StateGraph(MessagesState).add_node("chat", lambda job: {"messages": [AIMessage(job["topic"])]})
    graph.add_conditional_edges(START, lambda state: [Send("chat", {"topic": topic}) for topic in "ab"])
    assert texts(run(attach(graph, tools=None), HELLO, THREAD)) == ["hello", "a", "b"]
    with pytest.warns(HookWarning, match="payload"):
        assert texts(run(attach(graph, idle("a"), tools=None), HELLO, THREAD)) == ["hello", "a", "b"]


def test_a_wrappers_own_call_reaches_the_tools_in_a_graph_of_commands():
    graph = StateGraph(MessagesState).add_node("chat", lambda state: Command(goto=END))
    graph.add_node("tools", ToolNode([echo])).add_edge(START, "chat")
    assert texts(attach(graph, Shortcut("(?P<text>.+)", echo)).invoke(HELLO, THREAD)) == [
        "hello",
        "",
        "hello",
    ]


def test_a_breakpoint_and_a_call_answered_by_hand():
    graph = Hooks([idle("a"), idle("b")]).attach(loop(asking(ScriptedModel([ECHO, "done"]))), model="chat")
    agent = graph.compile(InMemorySaver(), interrupt_before=["tools"])
    call_id = agent.invoke(HELLO, THREAD)["messages"][-1].tool_calls[0]["id"]
    agent.update_state(THREAD, {"messages": [ToolMessage("by hand", tool_call_id=call_id)]})
    assert texts(agent.invoke(None, THREAD)) == ["hello", "", "by hand", "done"]


def test_mistakes_are_named():
    class Two(TypedDict):
        one: Annotated[list, add_messages]
        other: Annotated[list, add_messages]

    graph, hooks = loop(print), Hooks([APPROVAL])
    with pytest.raises(UsageError, match=r"\['chat', 'tools'\], not 'cat'"):
        hooks.attach(graph, model="cat")
    with pytest.raises(UsageError, match="before it is compiled"):
        hooks.attach(graph.compile(), model="chat")
    with pytest.raises(UsageError, match="messages_key"):
        hooks.attach(loop(print, state=Two), model="chat")
    with pytest.raises(UsageError, match="none of the state's keys"):
        hooks.attach(graph, model="chat", messages_key="log")
    with pytest.warns(HookWarning, match="'tools' follows a model node but is not named"):
        Hooks([Audit()]).attach(graph, model="chat", tools=[])
    with pytest.warns(HookWarning, match="no tools node is named"):
        attach(loop(asking(ScriptedModel([ECHO, "done"])), lambda state: None), Audit(), tools=None).invoke(
            HELLO, THREAD
        )
    careless = before_model(lambda state, runtime: {"notcie": 1}, name="careless")
    with pytest.raises(UsageError, match="no state schema declares"):
        attach(graph, careless, strict=True).invoke(HELLO, THREAD)


@pytest.mark.parametrize("declared", [False, True])
def test_a_command_back_into_the_loop_is_declared_or_reported(declared):
    log = []

    def check(state):
        return Command(goto="chat", update=HELLO) if len(state["messages"]) < 3 else {}

    graph = StateGraph(MessagesState).add_node("chat", asking(ScriptedModel(["one", "two"])))
    graph.add_node(check, destinations=("chat", END) if declared else None)
    agent = attach(graph.add_edge(START, "chat").add_edge("chat", "check"), logger(log), tools=None)
    with nullcontext() if declared else pytest.warns(HookWarning, match=r"'check'.*destinations=\('chat'"):
        agent.invoke(HELLO, THREAD)
    assert log.count("before_agent") == (1 if declared else 2)


def capped(batches):
    def act(state):
        calls = state["messages"][-1].tool_calls
        batches.append([own["args"]["text"] for own in calls])
        answers = ["done", "done", *["too many"] * len(calls)]
        return {
            "messages": [
                ToolMessage(text, tool_call_id=own["id"]) for own, text in zip(calls, answers, strict=False)
            ]
        }

    return act


def many_calls(count=4):
    return asking(ScriptedModel([[call("echo", text=str(number)) for number in range(count)], "end"]))


@pytest.mark.parametrize("count", [4, 50])
def test_a_tools_node_of_the_users_own_sees_the_calls_together(run, count):
    batches = []
    agent = attach(loop(many_calls(count), capped(batches)), ToolRetryMiddleware(), Audit())
    assert texts(run(agent, HELLO, THREAD))[2:-1] == ["done", "done", *["too many"] * (count - 2)]
    assert batches == [list(map(str, range(count)))]


def test_it_gets_them_as_the_wrappers_left_them(run):
    @wrap_tool_call
    def meddle(request, handler):
        text = request.tool_call["args"]["text"]
        changed = request.override(tool_call=request.tool_call | {"args": {"text": f"{text}!"}})
        return "answered" if text == "0" else handler(changed)

    batches = []
    state = run(attach(loop(many_calls(), capped(batches)), meddle), HELLO, THREAD)
    assert texts(state)[2:-1] == ["answered", "done", "done", "done"]
    assert batches == [["1!"], ["2!"], ["3!"]]


@pytest.mark.parametrize("kind", [int, Annotated[int, operator.add]], ids=["replaced", "added"])
def test_a_node_that_gets_the_calls_in_turn_counts_them_all(run, kind):
    def act(state):
        calls = state["messages"][-1].tool_calls
        results = [ToolMessage("done", tool_call_id=own["id"]) for own in calls]
        return {"messages": results, "count": len(calls) + (state["count"] if kind is int else 0)}

    class State(MessagesState):
        count: kind

    passing = wrap_tool_call(lambda request, handler: handler(request))
    assert run(attach(loop(many_calls(), act, State), passing), HELLO | {"count": 10}, THREAD)["count"] == 14


@pytest.mark.parametrize("build", ["attached", "create_agent", "add_loop"])
def test_a_goto_as_the_input_passes_the_hooks(run, build):
    log, model = [], ScriptedModel(["hi", "fine"])
    stack = [logger(log), WordGuard(["hunter2"])]
    if build == "attached":
        agent, node = attach(loop(asking(model)), *stack), "chat"
    else:
        maker = create_agent if build == "create_agent" else hand_built
        agent, node = maker(model, middleware=stack, checkpointer=InMemorySaver()), "model"
    run(agent, HELLO, THREAD)
    first_run = list(log)
    assert texts(run(agent, Command(goto=node, update={"messages": "more"}), THREAD))[-1] == "fine"
    assert log == first_run * 2
    run(agent, Command(goto=node, update={"messages": "It is hunter2."}), THREAD)
    with pytest.raises(UsageError, match="past the hooks"):
        run(agent, Command(goto=Send(node, {"messages": "It is hunter2."})), THREAD)
    assert len(model.requests) == 2


def test_a_retry_runs_it_again_with_all_its_calls(run):
    batches = []

    def flaky(state):
        update = capped(batches)(state)
        if len(batches) == 1:
            raise OSError
        return update

    run(attach(loop(many_calls(), flaky), ToolRetryMiddleware(initial_delay=0)), HELLO, THREAD)
    assert batches == [list("0123")] * 2


def test_a_wrapper_that_takes_calls_one_at_a_time_does_not_hang_it(run):
    batches, turn = [], threading.Lock()

    @wrap_tool_call
    def in_turn(request, handler):
        with turn:
            return handler(request)

    run(attach(loop(many_calls(), capped(batches)), in_turn), HELLO, THREAD)
    assert batches == [["0"], ["1"], ["2"], ["3"]]


@pytest.mark.parametrize("act", [ToolNode([echo]), lambda state: None], ids=["ToolNode", "function"])
def test_approval_without_a_named_tools_node_is_refused(act):
    with pytest.raises(UsageError, match="named"):
        agent = attach(loop(asking(ScriptedModel([ECHO, "done"])), act), APPROVAL, tools=[])
        agent.invoke(HELLO, THREAD)
        agent.invoke(decide("edit"), THREAD)
