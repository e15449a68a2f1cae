"""The gateway's own connections behave as the library's do."""

import gzip
import shutil
import ssl
import subprocess

import httpx2
import pytest

from tests.support.gateway import minimal
from tests.support.server import Answer, Server
from tests.support.streams import events, text_reply

HI = events(text_reply("Hi"))


def post(url):
    return httpx2.post(f"{url}/chat/completions", json=minimal("chat"), trust_env=False)


@pytest.mark.parametrize(
    "answer", [Answer([HI], broken=True), Answer([gzip.compress(HI)], headers={"content-encoding": "gzip"})]
)
def test_a_whole_reply_counts_if_it_is_compressed_or_its_connection_ends_badly(gateway, server, answer):
    server.replies = [answer]
    assert '"Hi"' in post(gateway()).text


def test_a_connection_is_used_again_and_keeps_no_cookie(gateway, server):
    server.respond, url = lambda body: Answer([HI], headers={"set-cookie": "user=a"}), gateway()
    post(url), post(url)
    assert len(server.client_ports) == 1
    assert "cookie" not in server.headers[1]


def test_no_redirect_is_followed(gateway, server):
    server.replies = [Answer([], 307, headers={"location": f"{server.url}/elsewhere"})]
    assert "redirects" in post(gateway()).text
    assert len(server.paths) == 1


def test_a_server_that_is_down_is_a_502(gateway):
    with Server() as gone:
        pass
    response = post(gateway(settings={"base_url": gone.url}))
    assert response.status_code == 502
    assert "Cannot reach" in response.text


def test_a_proxy_of_the_environment_is_used(gateway, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    server.replies = [Answer([HI])]
    post(gateway(settings={"base_url": "http://model.test/v1"}))
    assert server.paths == ["http://model.test/v1/chat/completions"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize(("is_trusted", "status"), [(True, 200), (False, 502)])
def test_a_servers_certificate_is_verified(gateway, tmp_path, monkeypatch, is_trusted, status):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    secure = Server(lambda body: Answer([HI]))
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    with secure:
        assert post(gateway(settings={"base_url": secure.url.replace("http", "https")})).status_code == status
