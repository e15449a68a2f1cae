"""Runs the MCP servers of an `mcpServers` file for the length of a command, and gives their tools."""

import asyncio
import io
import logging
import os
import re
import signal
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TextIO

import httpx
import json5
from dotenv import dotenv_values
from langchain_core.tools import BaseTool
from langchain_mcp_adapters.sessions import create_session
from langchain_mcp_adapters.tools import load_mcp_tools
from mcp import ClientSession, McpError, StdioServerParameters, stdio_client
from mcp.shared.version import SUPPORTED_PROTOCOL_VERSIONS
from mcp.types import METHOD_NOT_FOUND, AudioContent, CallToolResult, TextContent
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from toolwire.cli.storage import ALIASES
from toolwire.cli.terminal import read_text
from toolwire.core.errors import ToolwireError, UsageError

# Reads the `mcpServers` JSON that editors and desktop apps share.

# ${HOME}, ${env:HOME} and ${PORT:-8000}. One such as VS Code's ${input:key} is reported as not set.
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
# The keys under which various apps list a server's allowed tools, and then its forbidden ones.
_ONLY_KEYS = (
    "includeTools",
    "include_tools",
    "enabledTools",
    "enabled_tools",
    "allowedTools",
    "allowed_tools",
    "tools",
)
_NEVER_KEYS = (
    "disabledTools",
    "disabled_tools",
    "excludeTools",
    "exclude_tools",
    "blockedTools",
    "deniedTools",
)
# Matches a key with which another app may keep a tool or a server from the model, such as "toolFilter" but
# not "toolTimeout". Such a key is refused, since ignoring it would let that tool run.
_RESTRICTION = re.compile(
    r"tool(?!.*time)|disabl|exclu|inclu|den[yi]|block|allow|forbid|permission|filter|approval", re.IGNORECASE
)
# These restrict nothing, or are read elsewhere.
_HARMLESS = ("alwaysAllow", "autoApprove", "disabled")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'


class ServerConfig(BaseModel):
    """One server's entry. Keys that only another app knows, such as `autoApprove`, are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    env_file: Path | None = Field(None, validation_alias=AliasChoices("envFile", "env_file"))
    cwd: str | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    transport: Literal["stdio", "http", "sse"] | None = Field(
        None, validation_alias=AliasChoices("type", "transport")
    )

    # The allowed and the forbidden tools, as names or globs. Each list is under its key in the file.
    only: dict[str, list[str]] = {}
    never: dict[str, list[str]] = {}

    def offers(self, tool: str) -> bool:
        def is_in(patterns: list[str]) -> bool:
            return any(fnmatchcase(tool, pattern) for pattern in patterns)

        return all(map(is_in, self.only.values())) and not any(map(is_in, self.never.values()))

    @field_validator("transport", mode="before")
    @classmethod
    def _one_name_for_http(cls, name: Any) -> Any:
        return "http" if re.fullmatch(r"streamable[-_]?http", str(name), re.IGNORECASE) else name

    @field_validator("env", "headers", mode="before")
    @classmethod
    def _booleans_as_text(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            key: str(value).lower() if isinstance(value, bool) else value for key, value in values.items()
        }

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('it needs either "command" or "url"')
        asked = {value for key, value in self.headers.items() if key.lower() == "mcp-protocol-version"}
        if not asked.issubset(SUPPORTED_PROTOCOL_VERSIONS):
            raise ValueError(f"its MCP-Protocol-Version is none of {', '.join(SUPPORTED_PROTOCOL_VERSIONS)}")
        return self


def read_servers(files: list[Path]) -> dict[str, ServerConfig]:
    """The servers that are not disabled, by name. A later file's entry replaces an earlier one's."""
    entries = {name: (file, entry) for file in files for name, entry in _entries(file).items()}
    return {
        name: _server(entry, f"The MCP server {name!r} in {file}")
        for name, (file, entry) in entries.items()
        if not (isinstance(entry, dict) and _is_switched_off(entry))
    }


def _is_switched_off(entry: dict[str, Any]) -> bool:
    disabled, enabled = str(entry.get("disabled")).lower(), str(entry.get("enabled")).lower()
    return disabled in ("true", "1") or enabled in ("false", "0")


def _refuse_restrictions(keys: Iterable[str], subject: str) -> None:
    if unknown := [key for key in keys if _RESTRICTION.search(key) and key not in _HARMLESS]:
        raise UsageError(
            f'{subject} has "{unknown[0]}", which toolwire cannot obey. Remove it, and choose tools '
            'with "disabledTools" or "includeTools" in its entry.'
        )


def _entries(file: Path) -> dict[str, Any]:
    text = read_text(file.expanduser())
    try:
        document = json5.loads(text)  # Editors allow comments and trailing commas.
    except ValueError as error:
        raise UsageError(f"{file} is not JSON: {str(error).replace('<string>:', 'line ')}.") from None
    # "servers" is VS Code's name for the same table.
    entries = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(entries, dict):
        raise UsageError(f'{file} has no "mcpServers" object. It should look like {_EXAMPLE}.')
    beside = document | {f"mcp.{key}": value for key, value in _as_dict(document.get("mcp")).items()}
    _refuse_restrictions(
        (key for key, value in beside.items() if value and isinstance(value, list | dict)), str(file)
    )
    return entries


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _server(entry: Any, subject: str) -> ServerConfig:
    if not isinstance(entry, dict):
        raise UsageError(f"{subject} has to be an object, as in {_EXAMPLE}.")
    given = {key: _expanded(value, subject) for key, value in entry.items() if value is not None}
    only = {key: given.pop(key) for key in _ONLY_KEYS if key in given}
    never = {key: given.pop(key) for key in _NEVER_KEYS if key in given}
    _refuse_restrictions((key for key, value in given.items() if value not in ([], {}, False)), subject)
    try:
        server = ServerConfig.model_validate(given | {"only": only, "never": never})
    except ValidationError as error:
        # Pydantic's own text quotes the input, which may hold a key.
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if part not in ("only", "never"))
        reason = first["msg"].removeprefix("Value error, ")
        where = f" at {place}" if place else ""
        raise UsageError(f"{subject} is wrong{where}: {reason}.") from None
    if server.env_file:
        from_file = dotenv_values(stream=io.StringIO(read_text(server.env_file.expanduser())))
        server.env = {name: value for name, value in from_file.items() if value is not None} | server.env
    return server


def _expanded(value: Any, subject: str) -> Any:
    """The value with each `${VARIABLE}` in its strings replaced. `subject` names the server in an error."""

    def variable(found: re.Match[str]) -> str:
        name, default = found.groups()
        known = {"workspaceFolder": str(Path.cwd()), "userHome": str(Path.home()), **os.environ}
        if name not in known and default is None:
            raise UsageError(f"{subject} uses {found[0]}, but no such environment variable is set.")
        return known.get(name) or default or ""

    if isinstance(value, dict):
        return {key: _expanded(item, subject) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, subject) for item in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


# Starting, calling and stopping the servers.

_START_SECONDS = 120  # npx and uvx download a server the first time
_PING_SECONDS = 3
_QUOTED_LOG_CHARS = 400


@contextmanager
def mcp_tools(files: list[Path], runner: asyncio.Runner) -> Iterator[list[BaseTool]]:
    """Start every server in the files, on the runner's loop, and stop them all on leaving."""
    if not os.environ.get("TOOLWIRE_DEBUG"):
        # The SDK logs a traceback for each stray line that a server prints.
        logging.getLogger("mcp").setLevel(logging.CRITICAL)
    servers = [_Server(name, config) for name, config in read_servers(files).items()]
    with _unwinding_on_termination(runner.get_loop()):
        try:
            yield runner.run(_start(servers))
        finally:
            runner.run(_stop(servers))


async def _start(servers: list["_Server"]) -> list[BaseTool]:
    """Start the servers, and return their tools. A name that several have gets the server's as a prefix."""
    offered = await asyncio.gather(*(server.start() for server in servers))
    counts = Counter(tool.name for tools in offered for tool in tools)
    named = []
    for server, tools in zip(servers, offered, strict=True):
        for tool in tools:
            prefixed = f"{server.name}_{tool.name}"
            metadata = {**(tool.metadata or {}), ALIASES: (tool.name, prefixed)}
            name = prefixed if counts[tool.name] > 1 else tool.name
            named.append(tool.model_copy(update={"name": name, "metadata": metadata}))
    return named


async def _stop(servers: list["_Server"]) -> None:
    await asyncio.gather(*(server.stop() for server in servers))


class _Server:
    """One connection, held by a task of its own: the SDK has to close it in the task that opened it."""

    def __init__(self, name: str, config: ServerConfig) -> None:
        self.name = name
        self._config = config
        self._task: asyncio.Task[str] | None = None
        self._stopping = asyncio.Event()

    async def start(self) -> list[BaseTool]:
        tools: asyncio.Future[list[BaseTool]] = asyncio.Future()
        self._task = asyncio.create_task(self._serve(tools))
        either: list[asyncio.Future[Any]] = [tools, self._task]
        await asyncio.wait(either, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if tools.done():
            return tools.result()
        reason = self._task.result() if self._task.done() else f"no answer in {_START_SECONDS} seconds"
        raise ToolwireError(f"The MCP server {self.name!r} did not start: {reason}")

    async def stop(self) -> None:
        self._stopping.set()
        if self._task:
            await asyncio.wait([self._task])

    async def _serve(self, tools: asyncio.Future[list[BaseTool]]) -> str:
        """Hold the connection until `stop`, and return why it ended."""
        # A file, so that a server's log neither clutters the terminal nor sends it escapes.
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
            try:
                async with self._session(log) as session, asyncio.TaskGroup() as group:
                    loading = group.create_task(self._load_tools(session, tools))
                    await self._stopping.wait()
                    loading.cancel()
            except Exception as error:
                log.seek(0)
                last_lines = log.read()[-_QUOTED_LOG_CHARS:].strip()
                return _reason(error) + (f" Its log ends: {last_lines}" if last_lines else "")
        return "it was stopped."

    async def _load_tools(self, session: ClientSession, tools: asyncio.Future[list[BaseTool]]) -> None:
        try:
            has_tools = (await session.initialize()).capabilities.tools is not None
        except (McpError, RuntimeError) as error:
            # MCP has no `initialize` from its version 2026-07-28 on.
            is_unknown = isinstance(error, McpError) and error.error.code == METHOD_NOT_FOUND
            if is_unknown or "version" in str(error).lower():
                spoken = ", ".join(SUPPORTED_PROTOCOL_VERSIONS)
                raise ToolwireError(f"it speaks none of the MCP versions {spoken} ({error})") from error
            raise
        call: Any = partial(self._call, session)
        loaded = await load_mcp_tools(session, tool_interceptors=[call]) if has_tools else []
        tools.set_result([tool for tool in loaded if self._config.offers(tool.name)])

    @asynccontextmanager
    async def _session(self, log: TextIO) -> AsyncIterator[ClientSession]:
        config = self._config
        if config.command:
            program = StdioServerParameters(
                command=os.path.expanduser(config.command),  # noqa: PTH111  (a Path would drop "./")
                args=config.args,
                env=config.env,
                cwd=config.cwd and Path(config.cwd).expanduser(),
                encoding_error_handler="replace",
            )
            async with stdio_client(program, log) as streams, ClientSession(*streams) as session:
                yield session
        else:
            transport = config.transport or (
                "sse" if httpx.URL(config.url or "").path.endswith("/sse") else "http"
            )
            connection: Any = {"transport": transport, "url": config.url, "headers": config.headers}
            async with create_session(connection) as session:
                yield session

    async def _call(self, session: ClientSession, request: Any, handler: Any) -> Any:
        """Turn a failure into the call's result. The SDK would wait for ever on a connection that broke."""
        assert self._task
        call = asyncio.ensure_future(handler(request))
        pinging = asyncio.create_task(_keep_pinging(session))
        try:
            await asyncio.wait([call, self._task], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                reason = self._task.result()
            elif error := call.exception():
                reason = _reason(error)
            else:
                return _without_audio(call.result())
        finally:
            call.cancel()
            pinging.cancel()
        return CallToolResult(content=[_text(f"The MCP server {self.name!r} failed: {reason}")], isError=True)


async def _keep_pinging(session: ClientSession) -> None:
    """Ping the server, since the SDK notices that an HTTP server has died only at the next request."""
    while True:
        await asyncio.sleep(_PING_SECONDS)
        with suppress(Exception):  # A broken connection ends the server's task, which reports it.
            await session.send_ping()


def _without_audio(result: CallToolResult) -> CallToolResult:
    """Replace audio in a result with a note, because LangChain's adapter raises on it."""
    result.content = [
        _text(f"[{part.mimeType} left out]") if isinstance(part, AudioContent) else part
        for part in result.content
    ]
    return result


def _text(text: str) -> TextContent:
    return TextContent(type="text", text=text)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, httpx.HTTPStatusError):  # Its own text quotes the URL, which may hold a key.
        return f"HTTP {error.response.status_code}."
    message = str(error).rstrip(".") or f"the connection is closed ({type(error).__name__})"
    return f"{message}."


@contextmanager
def _unwinding_on_termination(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Let the block clean up before SIGTERM or SIGHUP ends the process. Servers get neither signal."""
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        if not received:
            received.append(number)
            for task in asyncio.all_tasks(loop):
                task.cancel()
            raise SystemExit(128 + number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
