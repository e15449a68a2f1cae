import toolwire
from toolwire.testing import ScriptedModel, call


def weather(city: str) -> str:
    """Give the weather in a city."""
    return f"Sunny in {city}"


def ask(agent, text="Weather in Oslo?", config=None):
    return agent.invoke({"messages": [("user", text)]}, config)


import logging
from typing import NotRequired

from langchain.agents.middleware import AgentState, before_model


class NoticeState(AgentState):
    notice: NotRequired[str]


@before_model(state_schema=NoticeState)
def log_size(state, runtime):
    count = len(state["messages"])
    logging.getLogger("agent").info("asking the model, with %d messages", count)
    return {"notice": "The context is getting long."} if count > 2 else None


model = ScriptedModel([call("weather", city="Oslo"), "It is sunny."])
agent = toolwire.create_agent(model, [weather], middleware=[log_size])
assert ask(agent)["notice"] == "The context is getting long."


from langchain_core.messages import AIMessage


@before_model(can_jump_to=["end"])
def guard(state, runtime):
    if "password" in state["messages"][-1].text.lower():
        return {"messages": [AIMessage("I can't help with that.")], "jump_to": "end"}
    return None


agent = toolwire.create_agent(ScriptedModel(), middleware=[guard])
assert ask(agent, "My PASSWORD is 1234")["messages"][-1].text == "I can't help with that."


from langchain.agents.middleware import AgentMiddleware, hook_config


class Quota(AgentMiddleware):
    def __init__(self, max_messages):
        self.max_messages = max_messages

    @hook_config(can_jump_to=["end"])
    def before_model(self, state, runtime):
        if len(state["messages"]) >= self.max_messages:
            return {"messages": [AIMessage("This conversation is full.")], "jump_to": "end"}
        return None


agent = toolwire.create_agent(ScriptedModel([call("weather", city="Oslo")]), [weather], middleware=[Quota(3)])
assert ask(agent)["messages"][-1].text == "This conversation is full."


print(toolwire.Hooks([log_size, guard, Quota(50)]).order())


from uuid import uuid4


@before_model(can_jump_to=["tools"])
def slash_command(state, runtime):
    last = state["messages"][-1]
    if last.type == "human" and last.text.startswith("/weather "):
        lookup = {"name": "weather", "args": {"city": last.text.removeprefix("/weather ")}, "id": uuid4().hex}
        return {"messages": [AIMessage("", tool_calls=[lookup])], "jump_to": "tools"}
    return None


agent = toolwire.create_agent(ScriptedModel(["It is sunny."]), [weather], middleware=[slash_command])
assert ask(agent, "/weather Rome")["messages"][2].text == "Sunny in Rome"


from langchain.agents.middleware import after_model

TOO_LONG = "Answer in five words or fewer."


@after_model(can_jump_to=["model"])
def keep_it_short(state, runtime):
    was_told = any(message.text == TOO_LONG for message in state["messages"])
    if len(state["messages"][-1].text.split()) > 5 and not was_told:
        return {"messages": [("user", TOO_LONG)], "jump_to": "model"}
    return None


model = ScriptedModel(["Well, it is rather sunny in Oslo today.", "Sunny."])
assert ask(toolwire.create_agent(model, middleware=[keep_it_short]))["messages"][-1].text == "Sunny."


import time

from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import SystemMessage

spare = ScriptedModel(["Sunny, says the spare."])


@wrap_model_call
def timed(request, handler):
    request = request.override(system_message=SystemMessage("Be brief."))
    started = time.perf_counter()
    try:
        return handler(request)
    except Exception:
        return handler(request.override(model=spare))
    finally:
        print(f"the model took {time.perf_counter() - started:.3f} s")


agent = toolwire.create_agent(ScriptedModel([ConnectionError("down")]), middleware=[timed])
assert ask(agent)["messages"][-1].text == "Sunny, says the spare."
assert spare.requests[0].messages[0] == {"role": "system", "content": "Be brief."}


from langchain.agents.middleware import wrap_tool_call


def forecast(city: str) -> str:
    """Give tomorrow's weather in a city."""
    raise TimeoutError("no answer")


@wrap_tool_call
def retry(request, handler):
    for _ in range(3):
        try:
            return handler(request)
        except Exception as error:
            reason = error
    return f"{request.tool_call['name']} failed three times: {reason}"


model = ScriptedModel([call("forecast", city="Oslo"), "I could not find out."])
agent = toolwire.create_agent(model, [forecast], middleware=[retry])
assert ask(agent)["messages"][2].text == "forecast failed three times: no answer"


from typing import TypedDict

from langgraph.graph import START


class Ticket(TypedDict):
    city: str
    report: str


hooks = toolwire.Hooks([guard, retry], state_schema=Ticket)
model = ScriptedModel([call("weather", city="Oslo"), "It is sunny."])

graph = hooks.graph()
graph.add_node("prepare", lambda state: {"messages": [("user", f"Weather in {state['city']}?")]})
graph.add_node("report", lambda state: {"report": f"{state['city']}: {state['messages'][-1].text}"})
graph.add_edge(START, "prepare")
graph.add_edge("prepare", hooks.add_loop(graph, model, [weather], then="report"))

assert graph.compile().invoke({"city": "Oslo"})["report"] == "Oslo: It is sunny."


def own_step(request):
    return f"{request.system_message.text} You said: {request.messages[-1].text}"


hooks = toolwire.Hooks([timed])
graph = hooks.graph()
graph.add_edge(START, hooks.add_loop(graph, own_step))
assert ask(graph.compile(), "hello")["messages"][-1].text == "Be brief. You said: hello"


from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from toolwire.hooks import pausing


@pausing
@after_model
def review(state, runtime):
    answer = state["messages"][-1]
    return {"messages": [answer.model_copy(update={"content": interrupt(answer.text)})]}


model = ScriptedModel(["It is suny."])
agent = toolwire.create_agent(model, middleware=[review, keep_it_short], checkpointer=InMemorySaver())
thread = {"configurable": {"thread_id": "1"}}

assert ask(agent, config=thread)["__interrupt__"][0].value == "It is suny."
assert agent.invoke(Command(resume="It is sunny."), thread)["messages"][-1].text == "It is sunny."
assert len(model.requests) == 1


@before_model
def careless(state, runtime):
    return {"notcie": "hello"}


try:
    ask(toolwire.create_agent(ScriptedModel(["Hi."]), middleware=[careless], strict=True))
except toolwire.UsageError as error:
    print(error)


from rich import print as show

from toolwire.hooks import Trace

model = ScriptedModel([call("forecast", city="Oslo"), "I could not find out."])
agent = toolwire.create_agent(model, [forecast], middleware=[log_size, retry])
trace = Trace()
ask(agent, config={"callbacks": [trace]})

show(trace.tree())
assert [run["calls"] for run in trace.runs if run["middleware"] == "retry"] == [3]


agent = toolwire.create_agent(ScriptedModel(["Hi."]), middleware=[log_size])
for event in agent.stream({"messages": "Hello"}, {"callbacks": [Trace(stream=True)]}, stream_mode="custom"):
    print(event["hook_run"]["middleware"], event["hook_run"]["seconds"])


from toolwire.hooks import LongThreadState

agent = toolwire.create_agent(
    ScriptedModel(["One.", "Two."]), state_schema=LongThreadState, checkpointer=InMemorySaver()
)
ask(agent, config=thread)
assert len(ask(agent, config=thread)["messages"]) == 4
