import asyncio
import socket
import time

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware
from langchain_core import exceptions as lc

from tests.support.agents import booking_tool, tool_loop
from tests.support.server import Answer, json_answer
from tests.support.streams import call_reply, delta, events, made, mock_model, part, text_reply
from toolwire import ChatToolwire, LimitError, Limits, StreamError, ToolwireError, UsageError


def model_on(server, **settings):
    return ChatToolwire(**{"model": "m", "base_url": server.url, "max_retries": 0, **settings})


@pytest.fixture(params=["sync", "async"])
def ask(request):
    return lambda model: model.invoke("Go") if request.param == "sync" else asyncio.run(model.ainvoke("Go"))


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"message": "bad role"}, lc.ModelInvalidRequestError),
        (422, "extra inputs", lc.ModelInvalidRequestError),
        (400, {"message": "This model's maximum context length is 8192 tokens"}, lc.ContextOverflowError),
        (500, {"message": "the request exceeds the available context size"}, lc.ContextOverflowError),
        (400, {"message": "Model Not Exist"}, lc.ModelNotFoundError),
        (400, {"message": "API key not valid"}, lc.ModelAuthenticationError),
        (401, {"message": "who?"}, lc.ModelAuthenticationError),
        (402, {"message": "pay"}, lc.ModelPermissionDeniedError),
        (403, {"message": "no"}, lc.ModelPermissionDeniedError),
        (404, {"message": "no such\nmodel"}, lc.ModelNotFoundError),
        (408, {"message": "slow"}, lc.ModelTimeoutError),
        (429, {"message": "reduce the length of your messages"}, lc.ModelRateLimitError),
        (429, {"message": "pay", "code": "insufficient_quota"}, lc.ModelPermissionDeniedError),
        (503, {"message": "busy"}, lc.ModelAPIError),
    ],
)
def test_a_status_and_the_same_error_in_a_stream_map_alike(server, status, error, kind):
    coded = {"status": status, **error} if isinstance(error, dict) else {"code": status, "message": error}
    server.replies = [json_answer({"error": error}, status), [delta(content="Hi"), {"error": coded}]]
    for _ in range(2):
        with pytest.raises(kind) as raised:
            model_on(server).invoke("Go")
        assert isinstance(raised.value, ToolwireError)
        assert raised.value.status_code == status
        assert ("\n" in str(raised.value)) is False


def test_langchains_retry_middleware_decides_by_the_error(server):
    agent = create_agent(
        model_on(server), middleware=[ModelRetryMiddleware(initial_delay=0, on_failure="error")]
    )
    server.replies = [json_answer({}, 503), text_reply("Hi"), json_answer({}, 401)]
    assert agent.invoke({"messages": ["Go"]})["messages"][-1].text == "Hi"
    with pytest.raises(lc.ModelAuthenticationError):
        agent.invoke({"messages": ["Go"]})
    assert len(server.bodies) == 3


def test_an_unreachable_server_gives_one_line(ask):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}/v1"
        with pytest.raises(lc.ModelConnectionError, match=f"^Cannot reach {url} .*Start the server.*$"):
            ask(ChatToolwire(model="m", base_url=url, max_retries=0))


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (Answer([events(call_reply("rooms", "{}")[:2], done=False)]), lc.IncompleteStreamError),
        (Answer([events([delta("", content="Hi")], done=False)]), lc.IncompleteStreamError),
        (Answer([]), lc.IncompleteStreamError),
        (Answer([events([delta(content="Hi")], done=False)], broken=True), lc.ModelConnectionError),
        (Answer([b"data: {oops\n\n", events(text_reply("Hi"))]), StreamError),
        (Answer([b"event: error\ndata: overloaded\n\n", events([])]), lc.ModelAPIError),
        (Answer([b"<html>Log in</html>"], content_type="text/html"), StreamError),
        (Answer([b'{"choices": [{"mess'], content_type="application/json"), StreamError),
        (json_answer({"status": "ok"}), StreamError),
        (json_answer({"error": {"message": "gone"}}), lc.ModelAPIError),
    ],
)
def test_a_reply_that_is_not_whole_raises(server, ask, answer, kind):
    server.replies = [answer]
    with pytest.raises(kind):
        ask(model_on(server))


BODY = events(
    [delta(content="é\u2028"), part(0, "1", "book", '{"room": "\ud83d'), part(0, arguments='\ude00"}')]
)


@pytest.mark.parametrize(
    "answer",
    [
        Answer([BODY]),
        Answer([bytes([byte]) for byte in BODY.replace(b"\\u00e9\\u2028", "é\u2028".encode())]),
        Answer([BODY.replace(b"data: ", b"data:").replace(b"\n", b"\r\n")]),
        Answer([BODY.replace(b"data: ", b": still here\n\nevent: ping\ndata: hello\n\nid: 1\ndata: ")]),
        Answer([b"\xef\xbb\xbf", BODY]),
        Answer([BODY], content_type="text/plain"),
        Answer([BODY.replace(b"data: [DONE]\n\n", events([delta("stop")], done=False))]),
    ],
)
def test_any_spelling_of_a_whole_stream_reads_alike(server, ask, answer):
    server.replies = [answer]
    message = ask(model_on(server))
    assert message.text == "é\u2028"
    assert made(message) == [("book", {"room": "😀"})]


def trickle(piece, first=b""):
    yield first
    for _ in range(500):
        time.sleep(0.02)
        yield piece


@pytest.mark.parametrize("piece", [b"", b": keep-alive\n\n"])
def test_a_stalled_stream_times_out_even_with_keep_alives(server, ask, piece):
    server.replies = [Answer(trickle(piece, events([delta(content="Hi")], done=False)))]
    with pytest.raises(lc.ModelTimeoutError, match="stalled"):
        ask(model_on(server, timeout=0.5))


def test_a_slow_reader_is_no_stall(server):
    server.replies = [Answer([events([delta(content="a")], done=False), events(text_reply("b"))])]
    stream = model_on(server, timeout=0.5).stream("Go")
    next(stream)
    time.sleep(0.7)
    assert "".join(chunk.text for chunk in stream) == "b"


def test_a_stream_is_retried_only_while_nothing_was_delivered(server, ask):
    def breaks_after(*chunks):
        return Answer([events(chunks, done=False)], broken=True)

    server.replies = [breaks_after(delta(role="assistant")), json_answer({}, 500), text_reply("Hi")]
    assert ask(model_on(server, max_retries=2)).text == "Hi"
    server.replies = [breaks_after(delta(content="H")), text_reply("Hi")]
    with pytest.raises(lc.ModelConnectionError):
        ask(model_on(server, max_retries=1))
    assert len(server.replies) == 1


def endless():
    return Answer(trickle(events([delta(content="more")], done=False)))


def test_closing_a_stream_frees_its_connection(server):
    server.replies = [endless()]
    stream = model_on(server).stream("Go")
    next(stream)
    stream.close()
    assert server.client_left.wait(3)


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_closing_or_cancelling_an_async_call_frees_its_connection(server, how):
    server.replies = [endless()]
    model = model_on(server)
    if how == "close":
        stream = model.astream("Go")
        await anext(stream)
        await stream.aclose()
    else:
        task = asyncio.create_task(model.ainvoke("Go"))
        while not server.bodies:
            await asyncio.sleep(0.05)
        task.cancel()
    assert await asyncio.to_thread(server.client_left.wait, 3)


async def test_connections_are_reused_and_one_held_open_is_not_waited_for(server, monkeypatch):
    model = model_on(server, timeout=5)
    server.replies = [Answer(trickle(b"", events(text_reply("Hi")))) for _ in range(2)]
    assert model.invoke("Go").text == (await model.ainvoke("Go")).text == "Hi"

    monkeypatch.setattr("toolwire.client.endpoint._GRACE_SECONDS", 5)
    server.client_ports.clear()
    server.respond = lambda body: text_reply("Hi")
    for _ in range(3):
        model.invoke("Go")
        await model.ainvoke("Go")
    assert len(server.client_ports) == 2


@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
def test_an_endless_event_is_refused_and_not_retried(server, ask, content_type):
    server.replies = [Answer(trickle(b"x" * 600, b"data: "), content_type=content_type)]
    with pytest.raises(LimitError, match="event_bytes=1,000") as raised:
        ask(model_on(server, limits=Limits(event_bytes=1000), max_retries=2))
    assert not raised.value.is_retryable


def test_a_call_that_groq_could_not_read_is_an_invalid_call(server):
    error = {
        "message": "Failed to call a function",
        "code": "tool_use_failed",
        "failed_generation": "<function=bo",
    }
    server.replies = [json_answer({"error": error}, 400)]
    assert [call["args"] for call in model_on(server, reask=0).invoke("Go").invalid_tool_calls] == [
        "<function=bo"
    ]


def test_text_that_cannot_be_encoded_is_named():
    with pytest.raises(lc.ModelInvalidRequestError, match="udc80"):
        mock_model(text_reply("Hi")).invoke("bad \udc80")


@pytest.mark.sweep
@pytest.mark.parametrize("broken", [True, False])
def test_a_connection_cut_at_any_byte_runs_each_call_as_meant_and_once(server, broken):
    pieces = [(0, "1", "book", ""), (0, None, None, '{"room": "ab", "nights": 1'), (0, None, None, "2}")]
    chunks = [
        *(part(*piece) for piece in pieces),
        part(1, "2", "book", '{"room": "cd"}'),
        delta("tool_calls"),
    ]
    body = events([{"choices": chunk["choices"]} for chunk in chunks])
    ran, outcomes = [], set()
    graph = tool_loop(model_on(server), [booking_tool(ran)])
    for end in range(len(body) + 1):
        ran.clear()
        server.replies = [Answer([body[:end]], broken=broken), text_reply("Done.")]
        try:
            graph.invoke({"messages": ["Go"]})
        except lc.ModelError as error:
            assert error.is_retryable is True
            assert ran == []
        outcomes.add(tuple(sorted(ran)))
    assert outcomes == {(), (("ab", 12), ("cd", 1))}


@pytest.mark.parametrize("answer", [json_answer({}), json_answer({"choices": []}), []])
def test_a_reply_without_a_completion_is_no_success(server, answer):
    server.replies = [answer]
    with pytest.raises(lc.ModelAPIError, match="no completion"):
        ChatToolwire(model="m", base_url=server.url, max_retries=0).invoke("Go")


@pytest.mark.parametrize(
    ("setting", "cure"), [({"top_k": 3}, "'top_k'.*extra_body"), ({"timeout": -1}, "timeout: ")]
)
def test_a_wrong_setting_is_named(setting, cure):
    with pytest.raises(UsageError, match=cure):
        mock_model([], **setting)
