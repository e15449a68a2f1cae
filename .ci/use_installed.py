"""Uses an installed toolwire as a new user would. Run by .ci/install, with the name of the extra."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import httpx2

sys.path.insert(0, str(Path(__file__).parent.parent))
import toolwire
from tests.support.server import Server
from tests.support.streams import TOOLS, call_reply, text_reply

COMMAND = Path(sys.executable).with_name("toolwire")
LEAK = '<tool_call>\n{"name": "book", "arguments": {"room": "12"}}\n</tool_call>'


def run(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=120, check=False)


def check_demo():
    def respond(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return text_reply(f"To {json.loads(last['content'])['city']}.")
        return call_reply("get_order", {"number": 1042})

    with Server(respond) as server:
        done = run("demo", "--base-url", server.url, "--model", "m")
    assert done.returncode == 0 and "To Tallinn." in done.stdout, done


def check_serve():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(lambda body: text_reply(LEAK)) as server:
        options = ["--base-url", server.url, "--model", "m", "--port", str(port)]
        with subprocess.Popen([COMMAND, "serve", *options]) as gateway:
            try:
                message = ask_once_up(gateway, f"http://127.0.0.1:{port}/v1/chat/completions")
            finally:
                gateway.terminate()
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"room": "12"}, message


def ask_once_up(gateway, url):
    request = {"messages": [{"role": "user", "content": "Go"}], "tools": TOOLS}
    deadline = time.monotonic() + 120
    while gateway.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.ConnectError):
            reply = httpx2.post(url, json=request, timeout=60, trust_env=False)
            return reply.raise_for_status().json()["choices"][0]["message"]
        time.sleep(0.5)
    sys.exit("toolwire serve did not start.")


def check_serve_names_its_extra():
    done = run("serve")
    assert done.returncode != 0 and "needs the extra 'serve'" in done.stderr, done


def check_local():
    model = toolwire.ChatToolwire.local("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=4)
    assert model.invoke("Say hello.").text


def check_mcp():
    import_module("toolwire.cli.mcp")


def check_postgres():
    import_module("toolwire.cli.database").postgres_threads()


CHECKS = {"serve": check_serve, "mcp": check_mcp, "postgres": check_postgres, "local": check_local}

if __name__ == "__main__":
    extra = sys.argv[1]
    assert Path(toolwire.__file__).is_relative_to(sys.prefix), toolwire.__file__
    check_demo()
    if extra != "serve":
        check_serve_names_its_extra()
    if extra:
        CHECKS[extra]()
