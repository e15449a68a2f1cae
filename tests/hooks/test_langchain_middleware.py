"""Each middleware that LangChain ships does its main job in toolwire as it does in LangChain.

A job runs in each set-up against the same scripted server. What the server was sent, and what the run gave,
have to be the same as with LangChain's agent and `ChatOpenAI`.
"""

import asyncio
import json
from functools import partial

import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents import middleware as stock
from langchain.agents.middleware.model_router import ModelChoice
from langchain_core.decisions.types import ClassifierResponse
from langchain_core.exceptions import ModelRefusalError
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.hooks.support import HELLO, THREAD, attached, echo, hand_built, texts
from tests.support.protocols import EVENTS
from tests.support.server import json_answer
from tests.support.streams import delta, part, text_reply
from toolwire import ChatToolwire, create_agent

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")

OPENAI = partial(ChatOpenAI, streaming=True, stream_usage=True)
SET_UPS = {
    "create_agent": (create_agent, ChatToolwire),
    "add_loop": (hand_built, ChatToolwire),
    "attach": (attached, ChatToolwire),
    "attach, ChatOpenAI": (attached, OPENAI),
}
JOBS = {}
ECHO = ("echo", {"text": "asked"})
DOWN = json_answer({"error": {"message": "down"}}, 503)


@pytest.fixture(params=["invoke", pytest.param("ainvoke", marks=pytest.mark.sweep)])
def run(request):
    """ChatOpenAI keeps its connections, so a test's async runs share one loop."""
    with asyncio.Runner() as runner:
        is_async = request.param == "ainvoke"
        yield lambda agent, *args: runner.run(agent.ainvoke(*args)) if is_async else agent.invoke(*args)


def job(kind):
    def register(function):
        JOBS[function.__name__] = (kind, function)
        return function

    return register


class SetUp:
    def __init__(self, build, model_class, run, server, folder):
        self.build, self.model_class, self.run, self.server, self.folder = (
            build,
            model_class,
            run,
            server,
            folder,
        )

    def model(self, name="m", **settings):
        return self.model_class(
            model=name, base_url=self.server.url, api_key="none", max_retries=0, **settings
        )

    def ask(self, middleware, *replies, tools=(echo,), given=HELLO, model=None):
        """A reply is text, the name and arguments of a call, or what the server is to send."""
        self.server.replies = [self._chunks(number, reply) for number, reply in enumerate(replies)]
        model = model or self.model()
        self.agent = self.build(model, list(tools), middleware=[middleware], checkpointer=InMemorySaver())
        return self.again(given)

    def again(self, given):
        return self.run(self.agent, given, THREAD)

    @property
    def sent(self):
        return [
            (
                body["model"],
                sorted(offered(body)),
                [(own["role"], text_of(own)) for own in body.get("messages", ())],
            )
            for body in self.server.bodies
        ]

    def _chunks(self, number, reply):
        if isinstance(reply, tuple):
            return [part(0, f"call_{number}", reply[0], json.dumps(reply[1])), delta("tool_calls")]
        return text_reply(reply) if isinstance(reply, str) else reply


def offered(body):
    return [own.get("function", own).get("name", own["type"]) for own in body.get("tools") or ()]


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(own["text"] for own in content).strip()


def failing(times):
    errors = [OSError("down")] * times

    @tool
    def fetch() -> str:
        """Fetch a page."""
        if errors:
            raise errors.pop()
        return "fetched"

    return fetch


def classifier(answer):
    def classify(request):
        return ClassifierResponse(model="c", answers=dict.fromkeys(request["questions"], answer))

    return RunnableLambda(classify)


@job(stock.AutoModeMiddleware)
def blocks_a_risky_call(at):
    risky = stock.AutoModeMiddleware(tools=["echo"], classifier=classifier({"type": "noul", "noul": 0.99}))
    assert "blocked" in texts(at.ask(risky, ECHO, "done"))[2]


@job(stock.ContextEditingMiddleware)
def clears_old_results(at):
    at.ask(
        stock.ContextEditingMiddleware(edits=[stock.ClearToolUsesEdit(trigger=1, keep=1)]), ECHO, ECHO, "done"
    )
    assert [text for role, text in at.sent[-1][2] if role == "tool"] == ["[cleared]", "asked"]


@job(stock.FilesystemFileSearchMiddleware)
def finds_files(at):
    (at.folder / "notes.txt").write_text("milk")
    search = stock.FilesystemFileSearchMiddleware(root_path=str(at.folder), use_ripgrep=False)
    assert texts(at.ask(search, ("grep_search", {"pattern": "milk"}), "done"))[2] == "/notes.txt"


@job(stock.HumanInTheLoopMiddleware)
def asks_for_approval(at):
    assert at.ask(stock.HumanInTheLoopMiddleware({"echo": True}), ECHO, ECHO, ECHO, "done")["__interrupt__"]
    edit = {"type": "edit", "edited_action": {"name": "echo", "args": {"text": "edited"}}}
    for decision in ({"type": "approve"}, edit, {"type": "reject", "message": "never"}):
        state = at.again(Command(resume={"decisions": [decision]}))
    assert [text.split()[-1] for text in texts(state)[2::2]] == ["asked", "edited", "never"]


@job(stock.LLMToolEmulator)
def emulates_a_tool(at):
    emulator = stock.LLMToolEmulator(model=at.model("emulator"))
    assert texts(at.ask(emulator, ECHO, "made up", "done"))[2] == "made up"


def selection(at, arguments, **options):
    """ChatOpenAI asks for JSON in the text, and ChatToolwire for a call."""

    def respond(body):
        if "ToolSelectionResponse" in offered(body):
            return at._chunks(0, ("ToolSelectionResponse", arguments))
        return text_reply(json.dumps(arguments) if "response_format" in body else "done")

    at.server.respond = respond
    at.ask(stock.LLMToolSelectorMiddleware(**options), tools=[echo, failing(0)])
    del at.server.bodies[:-1]
    return offered(at.server.bodies[-1])


@job(stock.LLMToolSelectorMiddleware)
def selects_tools(at):
    assert selection(at, {"tools": ["fetch"]}) == ["fetch"]


@job(stock.LLMToolSelectorMiddleware)
def falls_back_from_a_bad_selection(at):
    assert selection(at, {"chosen": ["fetch"]}, on_parsing_failure=["echo"]) == ["echo"]


@job(stock.ModelCallLimitMiddleware)
def limits_model_calls(at):
    assert "limit" in texts(at.ask(stock.ModelCallLimitMiddleware(run_limit=2), ECHO, ECHO))[-1]


@job(stock.ModelFallbackMiddleware)
def falls_back(at):
    assert texts(at.ask(stock.ModelFallbackMiddleware(at.model("spare")), DOWN, "spare"))[-1] == "spare"


@job(stock.ModelRefusalMiddleware)
def raises_for_a_refusal(at):
    choice = {"index": 0, "message": {"role": "assistant", "refusal": "No."}, "finish_reason": "stop"}
    refusal = json_answer({"id": "r", "object": "chat.completion", "model": "m", "choices": [choice]})
    with pytest.raises(ModelRefusalError):
        at.ask(stock.ModelRefusalMiddleware(), refusal, model=at.model(streaming=False))


@job(stock.ModelRetryMiddleware)
def retries_the_model(at):
    assert texts(at.ask(stock.ModelRetryMiddleware(initial_delay=0), DOWN, "up"))[-1] == "up"


@job(stock.ModelRouterMiddleware)
def routes_to_a_model(at):
    choices = {name: ModelChoice(at.model(name), name) for name in ("small", "large")}
    answer = {"type": "choice", "choice": "large", "probabilities": {"large": 1}, "confidence": 1}
    at.ask(
        stock.ModelRouterMiddleware(choices=choices, instructions="Pick.", classifier=classifier(answer)),
        "hi",
    )
    assert at.sent[0][:2] == ("large", ["echo"])


@job(stock.PIIMiddleware)
def redacts(at):
    state = at.ask(
        stock.PIIMiddleware("email", apply_to_output=True),
        "to b@x.example",
        given={"messages": "from a@x.example"},
    )
    assert texts(state) == ["from [REDACTED_EMAIL]", "to [REDACTED_EMAIL]"]


@job(stock.ProviderToolSearchMiddleware)
def defers_tools_to_the_servers_search(at):
    settings = {"api": "responses"} if at.model_class is ChatToolwire else {"use_responses_api": True}
    search = stock.ProviderToolSearchMiddleware(searchable_tools=["echo"])
    at.ask(
        search, EVENTS["responses"]([("text", "hi")]), tools=[echo, failing(0)], model=at.model(**settings)
    )
    [body] = at.server.bodies
    assert {
        name: own.get("defer_loading") for name, own in zip(offered(body), body["tools"], strict=True)
    } == {
        "echo": True,
        "fetch": None,
        "tool_search": None,
    }


@job(stock.ShellToolMiddleware)
def keeps_a_shell(at):
    commands = [("shell", {"command": command}) for command in ("WORD=milk", "echo $WORD")]
    assert texts(at.ask(stock.ShellToolMiddleware(at.folder), *commands, "done"))[4].strip() == "milk"


@job(stock.SummarizationMiddleware)
def summarizes_by_the_usage_that_the_server_reports(at):
    usage = {"prompt_tokens": 900, "completion_tokens": 1, "total_tokens": 901}
    summary = stock.SummarizationMiddleware(at.model(), trigger=("tokens", 800), keep=("messages", 1))
    at.ask(summary, [*text_reply("hi"), delta() | {"choices": [], "usage": usage}], "the gist", "done")
    first, *rest = texts(at.again({"messages": "more"}))
    assert first.endswith("the gist")
    assert rest == ["more", "done"]


@job(stock.TodoListMiddleware)
def keeps_a_todo_list(at):
    todos = [{"content": "write", "status": "pending"}]
    at.ask(stock.TodoListMiddleware(), ("write_todos", {"todos": todos}), "done")
    assert at.agent.get_state(THREAD).values["todos"] == todos


@job(stock.ToolCallLimitMiddleware)
def limits_tool_calls(at):
    state = at.ask(stock.ToolCallLimitMiddleware(run_limit=1), ECHO, ECHO, "done")
    assert [own.status for own in state["messages"] if own.type == "tool"] == ["success", "error"]


@job(stock.ToolErrorMiddleware)
def explains_a_tools_error(at):
    explain = stock.ToolErrorMiddleware(lambda error, request: f"it is {error}")
    assert texts(at.ask(explain, ("fetch", {}), "done", tools=[failing(1)]))[2] == "it is down"


@job(stock.ToolRetryMiddleware)
def retries_a_tool(at):
    retry = stock.ToolRetryMiddleware(initial_delay=0)
    assert texts(at.ask(retry, ("fetch", {}), "done", tools=[failing(2)]))[2] == "fetched"


@job(stock.ToolSearchMiddleware)
def loads_the_tools_that_a_search_finds(at):
    search = stock.ToolSearchMiddleware(searchable_tools=["echo", "fetch"])
    state = at.ask(
        search, ("tool_search", {"query": "page"}), ("fetch", {}), "done", tools=[echo, failing(0)]
    )
    assert texts(state)[-2] == "fetched"
    assert [names for _, names, _ in at.sent[:2]] == [["tool_search"], ["fetch", "tool_search"]]


@job(stock.ToolSearchMiddleware)
def dispatches_to_a_tool_that_a_search_finds(at):
    search = stock.ToolSearchMiddleware(searchable_tools=["fetch"], loading="dispatch")
    calls = [("tool_search", {"query": "page"}), ("call_tool", {"name": "fetch", "arguments": {}})]
    assert texts(at.ask(search, *calls, "done", tools=[echo, failing(0)]))[-2] == "fetched"


def test_every_middleware_has_a_job():
    members = (getattr(stock, name) for name in stock.__all__)
    shipped = {own for own in members if isinstance(own, type) and issubclass(own, stock.AgentMiddleware)}
    assert shipped - {stock.AgentMiddleware} == {kind for kind, _ in JOBS.values()}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_goes_as_in_langchain(name, run, server, tmp_path):
    def sent(build, model_class):
        server.bodies.clear()
        set_up = SetUp(build, model_class, run, server, tmp_path)
        JOBS[name][1](set_up)
        return set_up.sent

    expected = sent(stock_agent, OPENAI)
    for label, set_up in SET_UPS.items():
        assert sent(*set_up) == expected, label


@pytest.mark.parametrize("build", [create_agent, attached])
def test_context_editing_can_count_with_the_model(build, run, server, tmp_path):
    at = SetUp(build, ChatToolwire, run, server, tmp_path)
    edits = [stock.ClearToolUsesEdit(trigger=1, keep=0)]
    at.ask(stock.ContextEditingMiddleware(edits=edits, token_count_method="model"), ECHO, "done")
    assert at.sent[-1][2][-1] == ("tool", "[cleared]")
