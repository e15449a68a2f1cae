"""A setting or a piece of content is carried, or is a clear error."""

import json

import pytest
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import tool
from pydantic import BaseModel

from tests.support.stacks import calling, ours, script, text, theirs
from tests.support.streams import delta
from toolwire import ChatToolwire, ToolwireError, UsageError

CLAUDE = ("claude-sonnet-4-5", "anthropic", "messages")
PDF = {"type": "file", "base64": "JVBERi0=", "mime_type": "application/pdf"}
NOTES = {"type": "text-plain", "text": "Grass is green.", "mime_type": "text/plain", "title": "Notes"}
CITED = {"citations": {"enabled": True}}
SEARCH = [
    ("own", {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}),
    ("own", {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}),
]


def read(path: str) -> str:
    """Read a file."""


class Person(BaseModel):
    name: str
    age: int | None = None


def test_a_setting_without_a_field_is_an_error(server):
    script(server, text("Hi."))
    with pytest.raises(UsageError, match="no field for seed"):
        ours(server, *CLAUDE, seed=0).invoke("Hi.")
    assert ours(server, *CLAUDE, frequency_penalty=0).invoke("Hi.").text == "Hi."


def test_stop_keeps_a_request_without_tools_on_chat_completions(server):
    sent, model = script(server, text("Hi.")), ours(server, "gpt-5.4", "openai", None)
    model.invoke("Hi.", stop=["x"])
    assert sent[0]["stop"] == ["x"] and server.paths[0].endswith("/chat/completions")
    with pytest.raises(UsageError, match="no field for stop"):
        model.bind_tools([read]).invoke("Hi.", stop=["x"])


@pytest.mark.parametrize("document", [PDF | CITED, PDF | {"extras": CITED}, NOTES | CITED])
def test_a_documents_citations_are_asked_for_or_refused(server, document):
    sent, message = script(server, text("Hi.")), HumanMessage([document | {"context": "From May."}])
    ours(server, *CLAUDE).invoke([message])
    [block] = sent[0]["messages"][0]["content"]
    assert (block["type"], block["citations"], block["context"]) == (
        "document",
        {"enabled": True},
        "From May.",
    )
    with pytest.raises(UsageError, match="citations"):
        ours(server).invoke([message])


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("document", [NOTES, PDF | {"title": "Notes"}])
def test_a_documents_title_reaches_the_model(server, api, document):
    sent = script(server, text("Hi."))
    ours(server, api=api).invoke([HumanMessage([document])])
    assert "Notes" in json.dumps(sent[0])


def test_a_tools_extras_reach_claude_as_through_langchain(server):
    extras = {"cache_control": {"type": "ephemeral"}, "input_examples": [{"path": "a"}], "my_own": 1}
    sent, marked = script(server, text("Hi.")), tool(read, extras=extras)
    for model in (
        theirs(server, CLAUDE[0], "messages"),
        ours(server, *CLAUDE),
        ours(server, provider="openai"),
    ):
        model.bind_tools([marked]).invoke("Go.")
    assert sent[1]["tools"] == sent[0]["tools"]
    [other] = sent[2]["tools"]
    assert other.keys() == {"type", "function"} and '{"path": "a"}' in other["function"]["description"]


def test_a_tool_that_the_model_may_not_call_itself_is_not_offered_to_it(server):
    with pytest.raises(UsageError, match="allowed_callers"):
        ours(server).bind_tools([tool(read, extras={"allowed_callers": ["code_execution"]})]).invoke("Go.")


@pytest.mark.parametrize("api", ["chat", "responses", "messages", "ollama"])
def test_a_result_without_its_call_reaches_the_model_as_no_result(server, api):
    sent = script(server, text("Hi."))
    ours(server, "m", api=api).invoke(
        [HumanMessage("Total?"), ToolMessage("It is 4711.", tool_call_id="gone")]
    )
    assert "4711" in json.dumps(sent[0]) and "gone" not in json.dumps(sent[0])


@pytest.mark.parametrize("provider", ["anthropic", None])
def test_claudes_cap_is_its_own_as_with_langchain(server, provider):
    sent = script(server, text("Hi."))
    theirs(server, "claude-opus-4-5", "messages").invoke("Hi.")
    ours(server, "claude-opus-4-5", provider, "messages").invoke("Hi.")
    assert sent[1]["max_tokens"] == sent[0]["max_tokens"] > 8192


@pytest.mark.parametrize("version", [None, "v1"])
def test_a_servers_own_items_are_standard_blocks_and_go_back_once(server, version):
    sent, model = script(server, [*SEARCH, *text("News.")]), ours(server, *CLAUDE, output_version=version)
    reply = model.invoke("News?")
    assert [block["type"] for block in reply.content_blocks] == [
        "server_tool_call",
        "server_tool_result",
        "text",
    ]
    model.invoke(["News?", reply, "More."])
    assert sent[1]["messages"][1]["content"] == [
        SEARCH[0][1],
        SEARCH[1][1],
        {"type": "text", "text": "News."},
    ]


@pytest.mark.parametrize("field", ["images", "content"])
def test_pictures_and_citations_of_chat_completions_are_standard_blocks(server, field):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
    cited = {"type": "url_citation", "url_citation": {"url": "https://example.com", "title": "A"}}
    server.replies.append(
        [delta(content="Look."), delta(**{field: [picture]}), delta("stop", annotations=[cited])]
    )
    words, image = ours(server).invoke("Draw.").content_blocks
    assert words["annotations"] == [{"type": "citation", "url": "https://example.com", "title": "A"}]
    assert (image["type"], image["base64"]) == ("image", "aGk=")


@pytest.mark.parametrize(
    ("model", "provider", "api", "field"),
    [
        ("gpt-4.1", "openai", "chat", "response_format"),
        ("qwen3", "vllm", "chat", "response_format"),
        ("qwen3", "ollama", "ollama", "format"),
        ("gpt-3.5-turbo", "openai", "chat", "tools"),
        ("deepseek-chat", "deepseek", "chat", "tools"),
        ("house-model", None, "chat", "tools"),
    ],
)
def test_structured_output_is_enforced_by_the_server_where_it_can_be(server, model, provider, api, field):
    sent = script(server, calling("Person", name="Ada") if field == "tools" else text('{"name": "Ada"}'))
    assert ours(server, model, provider, api).with_structured_output(Person).invoke("Who?") == Person(
        name="Ada"
    )
    assert [name for name in ("response_format", "format", "tools") if name in sent[0]] == [field]


def test_openai_gets_a_strict_schema_only_where_one_can_say_the_same(server):
    class Scores(BaseModel):
        name: str
        points: dict[str, int] = {}

    sent = script(server, text('{"name": "Ada"}'))
    for schema in (Person, Scores):
        ours(server, provider="openai").with_structured_output(schema).invoke("Who?")
    strict, loose = (body["response_format"]["json_schema"] for body in sent)
    assert strict["strict"] and strict["schema"]["required"] == ["name", "age"] and "strict" not in loose


def test_an_answer_that_breaks_its_schema_is_asked_for_again(server):
    structured = ours(server, "qwen3", "vllm").with_structured_output(Person.model_json_schema())
    script(server, text('{"age": 3}'), text('```json\n{"name": "Ada"}\n```'))
    assert structured.invoke("Who?") == {"name": "Ada"}
    sent = script(server, text('{"age": 3}'))
    with pytest.raises(OutputParserException, match="name"):
        structured.invoke("Who?")
    assert len(sent) == 3


def from_chunks(*chunks):
    return ChatToolwire.from_stream(lambda messages, tools: iter(chunks)).invoke("Go.")


@pytest.mark.parametrize("key", ["content", "text", "delta"])
def test_typed_events_of_an_own_stream_are_read(key):
    reply = from_chunks({"type": "reasoning", key: "Hm."}, {"type": "text", key: "Hi."})
    assert (reply.text, reply.additional_kwargs["reasoning_content"]) == ("Hi.", "Hm.")


@pytest.mark.parametrize(
    "stranger",
    [
        {"type": "tool_call", "content": "read"},
        {"tool": "read", "args": {}},
        {"content": "", "thinking": "Hm."},
        ("reasoning", "Hm."),
        b"Hi.",
        "data: " + json.dumps(delta(content="Hi.")),
        'event: message_start\ndata: {"type": "message_start"}\n\n',
        json.dumps(delta(content="Hi.")),
        '{"model":"m","message":{"role":"assistant","content":"Hi."},"done":false}',
    ],
)
def test_an_event_of_an_unknown_shape_says_what_to_yield(stranger):
    with pytest.raises(ToolwireError, match="Yield"):
        from_chunks("Hello. ", stranger)


@pytest.mark.parametrize(
    "words", ['{"id": 1, "done": true, "choices": ["a"]}', "data: 3 rows were read today"]
)
def test_text_that_only_looks_like_an_event_is_the_answer(words):
    assert from_chunks(words).text == words


def test_an_sdks_stream_that_breaks_off_is_an_error():
    with pytest.raises(ToolwireError, match="cut off"):
        from_chunks(delta(content="It is safe to"))
    usage = {**delta(), "choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    assert from_chunks(delta(content="Hi."), usage).text == "Hi."
    assert from_chunks({"choices": [{"delta": {"content": "Hi."}}]}).text == "Hi."
