"""When an empty reply stands, when the model is asked once more, and when it is an error."""

from functools import partial

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from tests.support.stacks import calling, ours, script, text, theirs
from toolwire import InvalidToolCallsError, create_agent, route_tools

EMPTY = []


def send(to: str) -> str:
    """Send a mail."""
    return "Sent."


def own_graph(model):
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([send]))
    graph.add_node("chat", lambda state: {"messages": [model.bind_tools([send]).invoke(state["messages"])]})
    graph.add_edge(START, "chat").add_edge("tools", "chat")
    return graph.add_conditional_edges("chat", partial(route_tools, tools=[send])).compile()


@pytest.fixture(params=["ours", "theirs", "ours by route_tools", "theirs by route_tools"])
def run(request, server):
    def running(name):
        model = (ours if request.param.startswith("ours") else theirs)(server, name)
        agent = own_graph(model) if "route" in request.param else create_agent(model, [send])
        return agent.invoke({"messages": "Mail Ada."})["messages"]

    return running


@pytest.mark.parametrize("model", ["gpt-4.1", "claude-sonnet-4-5"])
def test_an_empty_reply_of_gpt_or_claude_stands(server, run, model):
    sent = script(server, EMPTY)
    assert run(model)[-1].text == "" and len(sent) == 1


def test_another_model_is_asked_once_more_and_may_then_be_silent_after_its_work(server, run):
    sent = script(server, calling("send", to="ada"), EMPTY)
    assert run("qwen3")[-1].text == "" and len(sent) == 3


def test_two_empty_replies_before_any_work_are_an_error(server, run):
    sent = script(server, EMPTY)
    with pytest.raises(InvalidToolCallsError, match="neither text nor a tool call"):
        run("qwen3")
    assert len(sent) == 2


@pytest.mark.parametrize("model", ["gpt-4.1", "qwen3"])
def test_an_agent_names_the_cap_that_left_a_reply_empty(server, run, model):
    sent = script(server, [("thinking", "Hm", "")], cut=True)
    with pytest.raises(InvalidToolCallsError, match="finish reason length"):
        run(model)
    assert len(sent) == 1


def test_a_model_hands_back_a_reply_that_the_cap_left_empty(server):
    sent = script(server, EMPTY, cut=True)
    reply = ours(server, "qwen3").bind_tools([send], tool_choice="any").invoke("Go.")
    assert reply.response_metadata["finish_reason"] == "length" and len(sent) == 1


def test_without_tools_a_second_empty_reply_stands(server):
    sent = script(server, EMPTY)
    assert create_agent(ours(server, "qwen3")).invoke({"messages": "Hush."})["messages"][-1].text == ""
    assert len(sent) == 2
    assert "tool" not in sent[1]["messages"][-1]["content"]


def test_a_reply_that_a_stop_sequence_may_have_ended_stands(server):
    sent = script(server, EMPTY, text("More."))
    agent = create_agent(ours(server, "qwen3", stop="\n"), [send])
    assert agent.invoke({"messages": "Go."})["messages"][-1].text == "" and len(sent) == 1


def test_a_closed_models_name_is_only_an_alias_on_a_self_hosted_server(server):
    script(server, EMPTY, text("Hello."))
    assert ours(server, "gpt-4", "vllm").invoke("Hi.").text == "Hello."


def test_work_of_an_earlier_turn_does_not_excuse_silence(server):
    script(server, calling("send", to="ada"), text("Sent."), EMPTY)
    agent = create_agent(ours(server, "qwen3"), [send])
    messages = agent.invoke({"messages": "Mail Ada."})["messages"]
    with pytest.raises(InvalidToolCallsError):
        agent.invoke({"messages": [*messages, ("user", "And Bo.")]})
