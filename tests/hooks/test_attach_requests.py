"""A wrapper's change to the request reaches any LangChain model inside the node, or is reported."""

import pytest
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    TodoListMiddleware,
    dynamic_prompt,
    wrap_model_call,
)
from langchain_core.language_models import BaseChatModel, SimpleChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    convert_to_openai_messages,
    message_chunk_to_message,
)
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.cache.memory import InMemoryCache
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode

from tests.hooks.support import HELLO, THREAD, ainvoke, echo, texts
from tests.hooks.test_attach import asking, attach, loop
from tests.support.streams import text_reply
from toolwire import UsageError
from toolwire.hooks import HookWarning
from toolwire.hooks.attach import model_calls
from toolwire.middleware import Audit, ResponseCache, ToolRules
from toolwire.testing import ScriptedModel, call


@tool
def delete() -> str:
    """Delete it all."""
    return "gone"


def changing(**changes):
    def change(request, handler):
        return handler(request.override(**{k: v(request) if callable(v) else v for k, v in changes.items()}))

    return wrap_model_call(change)


def only_echo(request):
    return [tool for tool in request.tools if tool.name == "echo"]


def names(tools):
    return [tool["function"]["name"] for tool in tools]


@pytest.mark.parametrize("how", ["invoke", "stream", "ainvoke", "astream"])
def test_a_change_reaches_another_providers_model_in_a_chain(server, how):
    server.respond = lambda body: text_reply("hi")
    model = ChatOpenAI(base_url=server.url, api_key="none", model="m", streaming=True)
    prompt = ChatPromptTemplate([("system", "own"), ("placeholder", "{messages}")])
    chain = prompt | model.bind_tools([echo, delete], tool_choice="delete").bind(seed=1)

    async def chat(state):
        if how == "astream":
            first, *rest = [chunk async for chunk in chain.astream(state)]
        elif how == "stream":
            first, *rest = chain.stream(state)
        else:
            first, rest = await chain.ainvoke(state) if how == "ainvoke" else chain.invoke(state), []
        return {"messages": [message_chunk_to_message(sum(rest, first))]}

    change = changing(system_prompt="added", tools=only_echo, model_settings={"top_p": 0.5})
    assert texts(ainvoke(attach(loop(chat, ToolNode([echo, delete])), change), HELLO, THREAD)) == [
        "hello",
        "hi",
    ]
    chain.invoke(HELLO)
    changed, outside = server.bodies
    assert changed["messages"][0]["content"] == "own\n\nadded"
    assert names(changed["tools"]) == ["echo"]
    assert changed["seed"] == 1
    assert changed["top_p"] == 0.5
    assert changed.get("tool_choice") is None
    assert outside["messages"][0]["content"] == "own"
    assert names(outside["tools"]) == ["echo", "delete"]


def test_another_model_gets_the_tools_and_the_choice(run, server):
    first = ChatOpenAI(base_url=server.url, api_key="none", model="m").bind_tools([echo], tool_choice="none")
    other = ScriptedModel(["other"])
    agent = attach(loop(lambda state: {"messages": [first.invoke(state["messages"])]}), changing(model=other))
    assert texts(run(agent, HELLO, THREAD)) == ["hello", "other"]
    assert server.bodies == []
    assert other.requests[0].tool_choice == "none"


def test_all_tools_can_be_taken_away(run):
    model = ScriptedModel(["hi"])
    graph = loop(lambda state: {"messages": [model.bind_tools([echo]).invoke(state["messages"])]})
    run(attach(graph, changing(tools=[])), HELLO, THREAD)
    assert not model.requests[0].tools


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (dynamic_prompt(lambda request: "be brief"), "system message"),
        (changing(tools=[]), "tools"),
        (changing(model=ScriptedModel()), "model"),
        (changing(response_format={"type": "object"}), "response format"),
    ],
)
def test_a_change_that_reaches_no_model_is_reported(run, change, lost):
    agent = attach(loop(lambda state: {"messages": [AIMessage("hi")]}), change)
    with pytest.warns(HookWarning, match=f"changed the {lost}, but .*'chat'.*from_stream"):
        run(agent, HELLO, THREAD)


def test_a_filter_that_was_not_shown_a_tool_is_reported():
    model = ScriptedModel(["hi"]).bind_tools([echo, delete])
    graph = loop(lambda state: {"messages": [model.invoke(state["messages"])]}, lambda state: None)
    with pytest.warns(HookWarning, match=r"not shown \['echo', 'delete'\]"):
        attach(graph, changing(tools=only_echo)).invoke(HELLO, THREAD)


class Echo(SimpleChatModel):
    """Answers with the first message that it got."""

    @property
    def _llm_type(self):
        return "echo"

    def _call(self, messages, stop=None, run_manager=None, **kwargs):
        return messages[0].text

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk(messages[0].text, chunk_position="last"))


async def first_of(chunks):
    first, *_ = [chunk async for chunk in chunks]
    return first


async def output_of(stream):
    return await (await stream).output


async def first_generation(result):
    return (await result).generations[0][0].message


ECHO = Echo()
ENTRY_POINTS = {
    "invoke": ECHO.invoke,  # taken before the patch
    "ainvoke": ECHO.ainvoke,
    "stream": lambda messages: next(ECHO.stream(messages)),
    "astream": lambda messages: first_of(ECHO.astream(messages)),
    "stream_events": lambda messages: ECHO.stream_events(messages, version="v3").output,
    "astream_events": lambda messages: output_of(ECHO.astream_events(messages, version="v3")),
    "generate": lambda messages: ECHO.generate([messages]).generations[0][0].message,
    "agenerate": lambda messages: first_generation(ECHO.agenerate([messages])),
    "generate_prompt": lambda messages: (
        ECHO.generate_prompt([ChatPromptValue(messages=messages)]).generations[0][0].message
    ),
    "agenerate_prompt": lambda messages: first_generation(
        ECHO.agenerate_prompt([ChatPromptValue(messages=messages)])
    ),
}


@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")
@pytest.mark.parametrize("way", ENTRY_POINTS)
def test_a_change_reaches_a_stock_model_however_the_node_calls_it(way):
    async def chat(state):
        reply = ENTRY_POINTS[way](state["messages"])
        return {"messages": [AIMessage((await reply if way.startswith("a") else reply).text)]}

    agent = attach(loop(chat), changing(system_prompt="Be brief."))
    assert texts(ainvoke(agent, HELLO, THREAD))[-1] == "Be brief."


def test_langchain_has_no_other_entry_point():
    public = {name for name in vars(BaseChatModel) if not name.startswith("_")}
    asks_nothing = {
        "model_config",
        "OutputType",
        "dict",
        "asdict",
        "bind",
        "bind_tools",
        "with_structured_output",
    }
    assert public - asks_nothing == ENTRY_POINTS.keys()


def test_a_wrapper_may_choose_a_runnable_that_is_no_chat_model(run):
    graph = loop(lambda state: {"messages": [ECHO.invoke(state["messages"])]})
    other = ScriptedModel([ConnectionError("down"), "other"]).with_retry(wait_exponential_jitter=False)
    assert texts(run(attach(graph, changing(model=other)), HELLO, THREAD))[-1] == "other"


def test_a_named_model_is_the_requests_model_and_the_node_runs_once(run):
    model, log, seen = ScriptedModel(["asked", "answer"]), [], []

    @wrap_model_call
    def consult(request, handler):
        seen.extend([request.model, request.model.invoke("Well?").text])
        return handler(request)

    assert texts(run(attach(loop(asking(model, log)), consult, llm=model), HELLO, THREAD))[-1] == "answer"
    assert seen[0] is model
    assert (seen[1], log) == ("asked", ["chat"])


def test_using_a_model_that_is_not_named_is_an_error_and_runs_no_node(run):
    log = []
    consult = wrap_model_call(lambda request, handler: request.model.invoke("Well?"), name="consult")
    agent = attach(
        loop(asking(ScriptedModel(["hi"]), log)), ModelFallbackMiddleware(ScriptedModel()), consult
    )
    with pytest.raises(UsageError, match="llm="):
        run(agent, HELLO, THREAD)
    assert log == []


SIDE_PROMPTS = {
    "own text": lambda messages: "Private.",
    "the user's text": lambda messages: messages[-1].text,
    "a quotation": lambda messages: [("system", "Private."), ("user", messages[-1].text)],
    "the conversation": lambda messages: [("system", "Private."), *messages],
}


def judged(judge, main, prompt):
    def chat(state):
        judge.invoke(SIDE_PROMPTS[prompt](state["messages"]))
        return {"messages": [main.invoke([("system", "own"), *state["messages"]])]}

    return loop(chat)


@pytest.mark.parametrize(
    ("prompt", "is_named"), [*((own, False) for own in list(SIDE_PROMPTS)[:3]), ("the conversation", True)]
)
def test_a_side_model_is_left_alone(run, prompt, is_named):
    judge, main, spare = ScriptedModel(["safe"] * 2), ScriptedModel([OSError()]), ScriptedModel(["spare"])
    stack = [ModelFallbackMiddleware(spare), TodoListMiddleware()]
    agent = attach(judged(judge, main, prompt), *stack, llm=main if is_named else None)
    assert texts(run(agent, HELLO, THREAD)) == ["hello", "spare"]
    assert [(bool(own.tools), "todo" in repr(own.messages)) for own in judge.requests] == [(False, False)] * 2
    assert names(main.requests[0].tools) == names(spare.requests[0].tools) == ["write_todos"]
    assert "Private" not in repr(spare.requests)


@pytest.mark.parametrize("wrapper", ["fallback", "prompt"])
def test_two_calls_with_the_conversation_are_an_error_and_none_goes_to_the_fallback(run, wrapper):
    judge, main, spare = ScriptedModel(["safe"] * 2), ScriptedModel([OSError()]), ScriptedModel(["spare"] * 2)
    change = ModelFallbackMiddleware(spare) if wrapper == "fallback" else changing(system_prompt="added")
    with pytest.raises(UsageError, match=r"several model calls.*llm="):
        run(attach(judged(judge, main, "the conversation"), change), HELLO, THREAD)
    assert spare.requests == []


def test_two_calls_with_the_conversation_are_fine_while_nothing_is_changed(run):
    graph = judged(ScriptedModel(["safe"]), ScriptedModel(["hi"]), "the conversation")
    assert texts(run(attach(graph, ModelFallbackMiddleware(ScriptedModel())), HELLO, THREAD))[-1] == "hi"


@pytest.mark.parametrize("is_named", [False, True])
def test_a_nodes_own_fallback_gets_the_change_too(run, is_named):
    model = ScriptedModel([OSError()]).with_fallbacks([ECHO])
    agent = attach(loop(asking(model)), changing(system_prompt="added"), llm=model if is_named else None)
    assert texts(run(agent, HELLO, THREAD))[-1] == "added"


def test_a_node_that_writes_its_own_prompt_needs_its_model_named(run):
    graph = loop(lambda state: {"messages": [ECHO.invoke(f"Answer: {state['messages'][-1].text}")]})
    with pytest.raises(UsageError, match=r"no model call.*llm="):
        run(attach(graph, changing(system_prompt="added")), HELLO, THREAD)
    assert texts(run(attach(graph, changing(system_prompt="added"), llm=ECHO), HELLO, THREAD))[-1] == "added"


def test_a_conversation_that_the_node_converts_is_still_found(run):
    model = ScriptedModel([call("echo", text="x"), "done"])
    bound = model.bind_tools([echo])
    graph = loop(lambda state: {"messages": [bound.invoke(convert_to_openai_messages(state["messages"]))]})
    run(attach(graph, changing(system_prompt="added")), HELLO, THREAD)
    assert [request.messages[0]["content"] for request in model.requests] == ["added"] * 2


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_setting_bound_to_the_named_model_keeps_the_nodes_own(run, server, is_bound):
    server.respond = lambda body: text_reply("hi")
    model = ChatOpenAI(base_url=server.url, api_key="none", model="m", streaming=True)
    bound = model.bind_tools([echo]).bind(seed=1)
    change = changing(model=lambda request: request.model.bind(top_p=0.5))
    run(attach(loop(asking(bound)), change, llm=bound if is_bound else model), HELLO, THREAD)
    [body] = server.bodies
    assert (body["seed"], body["top_p"], names(body["tools"])) == (1, 0.5, ["echo"])


def test_a_cache_tells_states_apart_when_the_model_is_named(run):
    class State(MessagesState):
        user: str

    def chat(state):
        return {"messages": [ECHO.invoke([("system", state["user"]), *state["messages"]])]}

    agent = attach(loop(chat, state=State), ResponseCache(InMemoryCache()), llm=ECHO)
    threads = ({"configurable": {"thread_id": name}} for name in "123")
    replies = [
        run(agent, HELLO | {"user": user}, next(threads))["messages"][-1] for user in ("ada", "bo", "ada")
    ]
    assert [reply.text for reply in replies] == ["ada", "bo", "ada"]
    assert "cache_hit" in replies[2].response_metadata


def test_mistakes_in_llm_are_named():
    with pytest.raises(UsageError, match="llm= takes the chat model"):
        attach(loop(asking(ECHO)), llm="gpt")
    with pytest.raises(UsageError, match="llm= names"):
        attach(loop(asking(ECHO)), llm={"other": ECHO})


def test_a_stack_that_changes_no_request_patches_nothing(run, monkeypatch):
    monkeypatch.setattr(model_calls, "_installed", False)
    monkeypatch.setattr(model_calls, "_install", lambda: pytest.fail("patched"))
    stack = [Audit(), ModelFallbackMiddleware(ScriptedModel()), ResponseCache(InMemoryCache())]
    assert texts(run(attach(loop(asking(ECHO)), *stack), HELLO, THREAD)) == ["hello", "hello"]


def test_middleware_that_does_not_use_the_model_runs_the_node_once(run):
    log = []
    stack = [
        Audit(),
        ResponseCache(InMemoryCache()),
        ToolRules(after={"delete": ["echo"]}),
        ModelFallbackMiddleware(ScriptedModel()),
    ]
    run(attach(loop(asking(ScriptedModel(["hi"]), log), ToolNode([echo, delete])), *stack), HELLO, THREAD)
    assert log == ["chat"]
