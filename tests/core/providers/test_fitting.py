"""Tools, media and settings as each provider takes them, and servers that take no tools."""

import json
import socket
from dataclasses import replace

import httpx2
import jsonschema
import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from tests.support.agents import booking_tool, tool_loop
from tests.support.protocols import bodies, refusal
from tests.support.streams import TOOLS, call_reply, events, made, mock_model, schema, text_reply
from toolwire import ChatToolwire, Provider, UsageError, to_openai
from toolwire.core.providers import PROVIDERS
from toolwire.core.providers.tools import fit_tools
from toolwire.core.tools import read_tools, tool_dict

HI = text_reply("Hi")
LEAK = text_reply('<tool_call>\n{"name": "book", "arguments": {"room": "a"}}\n</tool_call>')
IMAGE = {"type": "image", "base64": "aGVsbG8=", "mime_type": "image/png"}
WITH_PHOTO = [
    HumanMessage("Go"),
    AIMessage("", tool_calls=[{"id": "c1", "name": "photo", "args": {}}]),
    ToolMessage([{"type": "text", "text": "Shelf 4."}, IMAGE], tool_call_id="c1"),
]


def body_for(history="Go", tools=(), choice=None, **settings):
    requests = []
    model = mock_model(call_reply("rooms", {}), requests=requests, api_key="own", reask=0, **settings)
    (model.bind_tools(tools, tool_choice=choice) if tools else model).invoke(history)
    return bodies(requests)[-1]


def test_names_become_legal_and_distinct_everywhere_and_map_back():
    names, repairs, requests = ["db.search", "db_search", "db search", "x" * 80, "搜索"], [], []
    tools = [schema(name) for name in names]
    declared = [tool["function"]["name"] for tool in body_for(tools=tools, provider="openai")["tools"]]
    assert len(set(declared)) == 5
    assert declared[1] == "db_search"
    assert (max(map(len, declared)) <= 64) is True
    assert [
        tool["function"]["name"] for tool in body_for(tools=tools[::-1], provider="openai")["tools"]
    ] == declared[::-1]
    model = mock_model(
        call_reply(declared[0], {}),
        requests=requests,
        provider="openai",
        api_key="own",
        on_repair=repairs.append,
    )
    forced = model.bind_tools(tools, tool_choice="db.search")
    reply = forced.invoke("Go")
    assert made(reply) == [("db.search", {})]
    assert [(r.kind, r.position) for r in repairs] == [("tool_name", at) for at in (0, 2, 3, 4)]
    forced.invoke(["Go", reply])
    body = bodies(requests)[1]
    assert (
        body["tool_choice"]["function"]["name"]
        == body["messages"][1]["tool_calls"][0]["function"]["name"]
        == declared[0]
    )


def test_an_unknown_server_that_refuses_a_name_gets_legal_ones_from_then_on():
    requests = []
    model = mock_model(
        refusal("Invalid 'tools[0].function.name'"), call_reply("db_search", {}), requests=requests
    )
    for _ in range(2):
        assert made(model.bind_tools([schema("db.search")]).invoke("Go")) == [("db.search", {})]
    assert [body["tools"][0]["function"]["name"] for body in bodies(requests)] == [
        "db.search",
        "db_search",
        "db_search",
    ]


NODE = {
    "type": "object",
    "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "integer", "minimum": 1}},
}
RICH = [
    (
        {"$defs": {"node": NODE}, "properties": {"tree": {"$ref": "#/$defs/node"}}},
        [{"tree": {"next": {"next": {"n": 2}}}}],
    ),
    (
        {"anyOf": [{"properties": {k: {"type": "string"}}, "required": [k]} for k in "ab"]},
        [{"a": "x"}, {"b": "y"}],
    ),
    (
        {"properties": {"v": {"oneOf": [{"const": 1}, {"type": "string", "pattern": "^a"}]}}},
        [{"v": 1}, {"v": "ab"}],
    ),
    ({"properties": {"v": {"type": ["string", "null"]}, "any": {}}}, [{"v": None, "any": [1]}, {"any": 1.5}]),
    ({"properties": {"pair": {"type": "array", "prefixItems": [{"type": "string"}]}}}, [{"pair": ["a", 1]}]),
    ({}, [{}]),
]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_rewritten_schema_accepts_what_the_tool_accepts(provider):
    for parameters, accepted in RICH:
        tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", **parameters}}}
        before = json.dumps(tool)
        [declared] = map(tool_dict, fit_tools(read_tools([tool]), PROVIDERS[provider]))
        for arguments in accepted:
            jsonschema.validate(arguments, declared["function"]["parameters"])
        assert json.dumps(tool) == before


def test_a_constraint_that_ollama_drops_moves_into_the_description():
    repairs = []
    body = body_for(
        tools=[schema("f", n={"type": "integer", "minimum": 1})], provider="ollama", on_repair=repairs.append
    )
    assert body["tools"][0]["function"]["parameters"]["properties"]["n"] == {
        "type": "integer",
        "description": "(minimum: 1)",
    }
    assert [repair.kind for repair in repairs] == ["tool_schema"]


@pytest.mark.parametrize(
    ("settings", "roles", "has_image"),
    [
        ({"provider": "openai", "model": "gpt-4o"}, ["user", "assistant", "tool", "user"], True),
        ({"provider": "mistral"}, ["user", "assistant", "tool", "assistant", "user"], True),
        ({}, ["user", "assistant", "tool"], True),
        ({"provider": "vllm", "profile": {"image_inputs": False}}, ["user", "assistant", "tool"], False),
    ],
)
def test_media_in_a_result_go_where_the_provider_takes_them(settings, roles, has_image):
    messages = body_for(WITH_PHOTO, **settings)["messages"]
    assert [message["role"] for message in messages] == roles
    assert ("aGVsbG8=" in str(messages[-1])) == has_image


def test_a_model_that_refuses_an_image_gets_a_note():
    requests, blind = [], refusal("This model does not support image input")
    repairs = []
    assert (
        mock_model(blind, blind, HI, requests=requests, on_repair=repairs.append).invoke(WITH_PHOTO).text
        == "Hi"
    )
    assert any(repair.detail.startswith("image replaced by a note") for repair in repairs)
    assert [b"cannot read" in request.content for request in requests] == [False, False, True]
    with pytest.raises(ModelInvalidRequestError):
        mock_model(blind, HI).invoke([HumanMessage([IMAGE])])


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"provider": "deepseek", "thinking": False}, {"thinking": {"type": "disabled"}}),
        (
            {"provider": "deepseek", "thinking": "high"},
            {"thinking": {"type": "enabled"}, "reasoning_effort": "high"},
        ),
        ({"provider": "dashscope", "thinking": True}, {"enable_thinking": True}),
        ({"provider": "zhipu", "thinking": True}, {"thinking": {"type": "enabled", "clear_thinking": False}}),
        ({"provider": "zhipu", "thinking": False}, {"thinking": {"type": "disabled"}}),
        ({"provider": "ollama", "api": "chat", "thinking": False}, {"reasoning_effort": "none"}),
        (
            {"provider": "vllm", "thinking": False},
            {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
        ),
        ({"provider": "openrouter", "thinking": "low"}, {"reasoning": {"effort": "low"}}),
        ({"provider": "openai", "model": "gpt-5.6", "thinking": "low"}, {"reasoning": {"effort": "low"}}),
        (
            {"provider": "anthropic", "model": "claude-opus-5", "thinking": True},
            {"thinking": {"type": "adaptive"}},
        ),
        ({"provider": "minimax"}, {"reasoning_split": True}),
        ({"provider": "mistral", "seed": 1}, {"random_seed": 1, "seed": None}),
        ({"provider": "moonshot", "model": "kimi-k3", "temperature": 0}, {"temperature": None}),
        (
            {
                "provider": "azure",
                "base_url": "https://x.openai.azure.com/openai/v1",
                "model": "mistral-large",
                "max_tokens": 9,
            },
            {"max_tokens": 9},
        ),
    ],
)
def test_settings_go_out_in_the_providers_words(settings, fields):
    body = body_for(**settings)
    assert {name: body.get(name) for name in fields} == fields


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"provider": "moonshot", "model": "kimi-k3", "thinking": False}, "always thinks"),
        ({"provider": "lmstudio", "thinking": False}, "No way is known"),
        ({"thinking": "lots"}, "low, medium"),
    ],
)
def test_thinking_that_cannot_be_set_is_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        mock_model(HI, **settings)


def test_a_forced_choice_depends_on_thinking():
    sent = [body_for(tools=TOOLS, choice="any", provider="deepseek", thinking=on) for on in (None, False)]
    assert [body.get("tool_choice") for body in sent] == [None, "required"]


def test_openrouters_404_for_a_choice_is_worked_around():
    gone = refusal("No endpoints found that support the provided 'tool_choice' value.", 404)
    model = mock_model(gone, call_reply("rooms", {}), provider="openrouter", api_key="own")
    assert made(model.bind_tools(TOOLS, tool_choice="any").invoke("Go")) == [("rooms", {})]


def test_history_rules_of_single_providers():
    named = [HumanMessage("Go"), AIMessage("Hi", name="agent")]
    assert body_for(named, provider="mistral")["messages"][1:] == [
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": "Go on."},
    ]
    assert to_openai(named, "deepseek")[1]["reasoning_content"] == " "
    long_id = "tool_" + "x" * 45
    signed = AIMessage(
        "",
        tool_calls=[{"id": long_id, "name": "f", "args": {}}],
        additional_kwargs={"reasoning_details": [{"id": long_id}]},
    )
    turn = to_openai([signed], "openrouter")[0]
    assert turn["reasoning_details"][0]["id"] == turn["tool_calls"][0]["id"] != long_id


def test_a_known_model_has_a_profile():
    model = ChatToolwire(model="gpt-4o", provider="openai")
    assert model.profile["max_input_tokens"] == 128_000
    assert model.profile["image_inputs"] is True
    SummarizationMiddleware(model, trigger=("fraction", 0.8))
    assert ChatToolwire(model="gpt-4o", provider="vllm").profile is None


def test_a_former_port_is_tried_when_nothing_listens(server):
    server.replies = [HI]
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        moved = Provider(
            base_url=f"http://127.0.0.1:{unlistening.getsockname()[1]}/v1", former_url=server.url
        )
        assert ChatToolwire(model="m", provider=moved, max_retries=0).invoke("Go").text == "Hi"


def serving(respond, provider, documents=None, headers=None):
    """A model on a mock that also has `documents` by their paths, and the bodies that it posts."""
    posted = []

    def handle(request):
        if not request.url.path.endswith("/completions"):
            found = (documents or {}).get(request.url.path)
            return httpx2.Response(200, json=found) if found else httpx2.Response(404)
        posted.append(body := json.loads(request.content))
        answer = respond(body) or (text_reply("Done.") if "booked" in str(body) else LEAK)
        if isinstance(answer, list):
            return httpx2.Response(
                200, headers={"content-type": "text/event-stream", **(headers or {})}, content=events(answer)
            )
        return answer

    client = httpx2.Client(transport=httpx2.MockTransport(handle))
    return ChatToolwire(
        model="m", provider=provider, base_url="http://mock.test/v1", api_key="own", http_client=client
    ), posted


@pytest.mark.parametrize(
    ("provider", "complaint", "status"),
    [
        ("ollama", "registry.ollama.ai/library/m does not support tools", 400),
        (None, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set', 400),
        ("openrouter", "No endpoints found that support tool use.", 404),
        ("llamacpp", "tools param requires --jinja flag", 500),
    ],
)
def test_refused_tools_go_into_the_prompt_from_then_on(provider, complaint, status):
    ran = []
    model, posted = serving(lambda body: "tools" in body and refusal(complaint, status), provider)
    with pytest.warns(UserWarning, match="into the prompt") as warned:
        state = tool_loop(model, [booking_tool(ran)]).invoke({"messages": ["Go"]})
    assert ran == [("a", 1)]
    assert state["messages"][-1].text == "Done."
    assert len(warned) == 1
    assert ["tools" in body for body in posted] == [True, False, False]


@pytest.mark.filterwarnings("ignore:The server takes no tools")
@pytest.mark.parametrize("takes_tools", [False, True])
@pytest.mark.parametrize(("provider", "headers"), [("llamacpp", {}), (None, {"server": "llama.cpp"})])
async def test_llama_server_is_asked_whether_its_template_ignores_tools(provider, headers, takes_tools):
    props = {
        "/props": {"chat_template": "{{ messages }}", "chat_template_caps": {"supports_tools": takes_tools}}
    }
    model, posted = serving(lambda body: None, provider, props, headers)
    await model.bind_tools(TOOLS).ainvoke("Go")
    assert ("tools" in posted[-1]) == takes_tools
    assert ("book" in str(posted[-1]["messages"])) == (not takes_tools)


TEMPLATE = """{% for t in tools or [] %}Tool: {{ t | tojson }}
{% endfor %}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or []
%}<act>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</act>{% endfor
%}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""


def test_a_templates_file_is_read_once_and_its_wording_tells_models_apart(tmp_path):
    models = []
    for word in ("Tool", "Function"):
        (file := tmp_path / "chat.jinja").write_text(TEMPLATE.replace("Tool", word))
        models.append(mock_model(HI, format=file))
    file.unlink()
    assert repr(models[0]) != repr(models[1])
    assert models[0].bind_tools(TOOLS).invoke("Go").text == "Hi"


@pytest.mark.filterwarnings("ignore:The server takes no tools")
def test_prompted_tools_take_the_format_of_the_template_that_the_server_reports():
    act = text_reply('<act>{"name": "book", "arguments": {"room": "a"}}</act>')
    refusing = refusal("m does not support tools")
    model, posted = serving(
        lambda body: refusing if "tools" in body else act, "ollama", {"/api/show": {"template": TEMPLATE}}
    )
    assert made(model.bind_tools(TOOLS).invoke("Go")) == [("book", {"room": "a"})]
    assert "<tool_call>" not in str(posted[-1])


def test_a_changed_provider_is_left_as_it_is():
    lenient = replace(PROVIDERS["openai"], strict_names=False)
    assert (
        body_for(tools=[schema("db.search")], provider=lenient)["tools"][0]["function"]["name"] == "db.search"
    )
