"""Starts `toolwire serve` and its peers on loopback, each as its own documentation says."""

import json
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import toolwire

MODEL = "demo"
# As "openai/", LiteLLM sends a request of Messages on to Responses, which the mock server does not speak.
VLLM_MODEL = "demo-on-vllm"
KEY = f"sk-{secrets.token_hex(24)}"  # LiteLLM does not start without a strong one.
_LITELLM, _FORGE = "litellm[proxy]==1.108.22", "forge-guardrails==0.10.0"
# Otherwise LiteLLM downloads each of these lists.
_LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_OFFLINE = {"LITELLM_TELEMETRY_DISABLED": "true"} | {f"LITELLM_LOCAL_{name}": "True" for name in _LISTS}
_START_SECONDS = 180


@dataclass
class Proxy:
    port: int
    process: psutil.Popen
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def cpu_seconds(self):
        times = self.process.cpu_times()
        return times.user + times.system

    def megabytes(self):
        return self.process.memory_info().rss / 1e6


@contextmanager
def proxies_before(upstream):
    """The three proxies by name, toolwire first."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        config = Path(folder, "litellm.yaml")
        server = {"api_base": upstream, "api_key": "unused"}
        routes = [
            {"model_name": name, "litellm_params": {"model": f"{provider}/{MODEL}", **server}}
            for name, provider in ((MODEL, "openai"), (VLLM_MODEL, "hosted_vllm"))
        ]
        config.write_text(json.dumps({"model_list": routes}))
        starts = {
            "toolwire": _toolwire_start(upstream),
            "LiteLLM": (
                [_python_with(_LITELLM).with_name("litellm"), "--config", config],
                {"LITELLM_MASTER_KEY": KEY, **_OFFLINE},
            ),
            "forge": ([_python_with(_FORGE), "-m", "forge.proxy", "--backend-url", upstream], {}),
        }
        proxies = {
            name: stack.enter_context(_running(*start, Path(folder, f"{name}.log")))
            for name, start in starts.items()
        }
        for proxy in proxies.values():
            _wait_for(proxy)
        yield proxies


@contextmanager
def toolwire_before(upstream, *options):
    with (
        TemporaryDirectory() as folder,
        _running(*_toolwire_start(upstream, *options), Path(folder, "toolwire.log")) as proxy,
    ):
        _wait_for(proxy)
        yield proxy


def _toolwire_start(upstream, *options):
    command = [sys.executable, "-m", "toolwire", "serve", "--base-url", upstream, "--model", MODEL, *options]
    return command, {"PYTHONPATH": str(Path(toolwire.__file__).parent.parent)}


def _python_with(requirement):
    """Of an environment in uv's cache, since the peers' pins and forge's Python are not the project's."""
    command = ["uv", "tool", "run", "--quiet", "--python", "3.12", "--no-python-downloads", "--from"]
    script = "import sys; print(sys.executable)"
    return Path(subprocess.check_output([*command, requirement, "python", "-c", script], text=True).strip())


@contextmanager
def _running(command, variables, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with log.open("w") as output:
        process = psutil.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={"HOME": str(log.parent), **variables},  # None of the user's keys or settings.
            cwd=log.parent,
            stdout=output,
            stderr=output,
        )
    try:
        yield Proxy(port, process, log)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _wait_for(proxy):
    deadline = time.monotonic() + _START_SECONDS
    while proxy.process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", proxy.port)):
            return
        time.sleep(0.2)
    raise RuntimeError(f"{proxy.log.stem} did not start:\n{proxy.log.read_text()}")
