"""Several models behind one gateway, and what its operator sees."""

import io
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from typer.testing import CliRunner

from tests.support.gateway import PATHS, minimal, offering, serving
from tests.support.protocols import stream
from tests.support.server import Answer, Server, json_answer
from tests.support.streams import text_reply
from toolwire import ChatToolwire, UsageError
from toolwire.cli.app import app
from toolwire.gateway import create_app
from toolwire.middleware import Audit


@pytest.fixture
def other():
    with Server(lambda body: Answer([stream("messages", [("text", "Small.")])])) as other:
        yield other


@pytest.fixture
def url(server, other):
    server.respond = lambda body: text_reply("Large.")
    models = {
        "claude-*haiku*": ChatToolwire(model="4b", base_url=other.url, api="messages", api_key="small-key"),
        "claude-*": ChatToolwire(model="32b", base_url=server.url, api_key="large-key"),
    }
    with serving(create_app({**models, "opus[1m]": models["claude-*"]})) as url:
        yield url


def post(url, api="chat", headers=None, **fields):
    return httpx2.post(url + PATHS[api], json=minimal(api, **fields), headers=headers)


@pytest.mark.parametrize(
    ("name", "answer"), [("claude-haiku-4-5", "Small."), ("claude-opus-5", "Large."), ("opus[1m]", "Large.")]
)
def test_the_first_name_that_matches_chooses_the_server(url, api, name, answer):
    assert answer in post(url, api, model=name).text


def test_an_unknown_name_is_a_404_that_names_the_choices(url, api):
    response = post(url, api, model="medium")
    assert response.status_code == 404
    assert "claude-*haiku*, claude-*, opus[1m]" in response.text


def test_the_names_are_listed(url):
    assert len(httpx2.get(f"{url}/models").json()["data"]) == 3


def test_no_request_chooses_an_address_a_key_or_a_model_behind_its_name(url, server, other):
    post(url, model="claude-opus-5", base_url=other.url, api_key="small-key", models=["4b"], fallbacks=["4b"])
    assert other.bodies == []
    assert server.headers[0]["authorization"] == "Bearer large-key"
    assert server.bodies[0].keys() == {"model", "messages", "stream", "stream_options"}


@pytest.mark.parametrize("models", [{}, {"a": "gpt"}, {3: None}])
def test_a_wrong_dict_is_refused(models):
    with pytest.raises(UsageError):
        create_app(models)


def test_a_server_that_hangs_holds_up_no_other(server):
    """Ollama's size of context is asked for in a thread, and 40 are more than the loop's own pool has."""
    released, arrived = threading.Event(), threading.Semaphore(0)

    def hang(body):
        arrived.release()
        released.wait(20)
        return json_answer({}, 500)

    server.respond = lambda body: text_reply("Hi")
    with Server(hang) as hung, ThreadPoolExecutor(40) as pool:
        models = {
            "hung": ChatToolwire(model="m", base_url=hung.url, provider="ollama"),
            "well": ChatToolwire(model="m", base_url=server.url),
        }
        with serving(create_app(models, middleware=[Audit(io.StringIO())])) as url, httpx2.Client() as client:
            body = minimal("chat", model="hung", **offering("chat"))
            waiting = [pool.submit(client.post, f"{url}/chat/completions", json=body) for _ in range(40)]
            assert all(arrived.acquire(timeout=4) for _ in waiting)
            status = post(url, model="well").status_code
            still_waiting = not any(each.done() for each in waiting)
            released.set()
            pool.shutdown()
    assert status == 200
    assert still_waiting


def test_with_a_key_any_host_is_served(gateway, server):
    server.replies = [text_reply("Hi")]
    assert post(gateway(key="team"), headers={"host": "llm.team.test", "x-api-key": "team"}).is_success


def test_a_servers_401_is_a_502_that_says_whose_key_failed(gateway, server, api):
    server.replies = [json_answer({"error": "bad key upstreams-key"}, 401)]
    response = post(gateway(), api)
    assert response.status_code == 502
    assert "The gateway's own key for the server of 'qwen3' failed" in response.text
    assert "upstreams-key" not in response.text


def test_the_log_the_audit_and_the_reply_share_an_id_and_have_the_real_model(gateway, server, caplog):
    caplog.set_level(logging.INFO, "toolwire.gateway")
    server.replies, audit = (
        [Answer([stream("chat", parts)]) for parts in ([], [("text", "Hi")])],
        io.StringIO(),
    )
    url = gateway(middleware=[Audit(audit)], any_model=True)
    response = post(url, stream=True)
    metrics, record = httpx2.get(f"{url[:-3]}/metrics").text, json.loads(audit.getvalue())
    assert record["request_id"] == response.headers["x-request-id"]
    assert record["name"] == "asked-for"
    assert record["input_tokens"] == 10
    assert f"id={record['request_id']} input_tokens=10 " in caplog.text
    assert 'toolwire_tokens_total{kind="input",model="asked-for"} 10.0' in metrics
    assert 'toolwire_first_output_seconds_count{model="asked-for"} 1.0' in metrics


def serve(monkeypatch, *arguments):
    """The command's result, and the app that it would run."""
    apps = []
    monkeypatch.setattr("uvicorn.run", lambda app, **settings: apps.append(app))
    monkeypatch.setattr("toolwire.gateway.metrics.logger.handlers", [logging.NullHandler()])
    return CliRunner().invoke(app, ["serve", *arguments]), apps


def test_the_command_loads_a_dict_of_models(monkeypatch, tmp_path, server):
    (tmp_path / "team.py").write_text(
        f"import toolwire\nours = {{'large': toolwire.ChatToolwire(model='32b', base_url={server.url!r})}}"
    )
    server.replies = [text_reply("Hi")]
    with serving(serve(monkeypatch, "--models", f"{tmp_path}/team.py:ours")[1][0]) as url:
        assert post(url, model="large").is_success


def test_the_command_sets_the_servers_timeout(monkeypatch, server):
    released = threading.Event()
    server.respond = lambda body: released.wait(5) and text_reply("Hi")
    with serving(serve(monkeypatch, "--base-url", server.url, "--timeout", "0.1")[1][0]) as url:
        assert post(url).status_code == 504
    released.set()


@pytest.mark.parametrize(
    "arguments", ["--model a --model b", "--base-url a --base-url b", "--models a.py --model a"]
)
def test_options_that_contradict_each_other_point_to_the_dict(monkeypatch, arguments):
    result, _ = serve(monkeypatch, *arguments.split())
    assert "--models" in str(result.exception)
