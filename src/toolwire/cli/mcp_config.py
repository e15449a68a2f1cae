"""Reads the `mcpServers` JSON that editors and desktop apps share."""

import io
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self

import json5
from dotenv import dotenv_values
from mcp.shared.version import SUPPORTED_PROTOCOL_VERSIONS
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from toolwire.cli.terminal import read_text
from toolwire.core.errors import UsageError

# ${HOME}, ${env:HOME} and ${PORT:-8000}. One such as VS Code's ${input:key} is reported as not set.
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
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
# Another app's way of keeping a tool or a server from the model. Ignoring it would let that tool run.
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

    # By the key that each list of names or globs stood under.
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
        return {key: str(own).lower() if isinstance(own, bool) else own for key, own in values.items()}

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
    return str(entry.get("disabled")).lower() in ("true", "1") or str(entry.get("enabled")).lower() in (
        "false",
        "0",
    )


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
    beside = document | {f"mcp.{key}": own for key, own in _as_dict(document.get("mcp")).items()}
    _refuse_restrictions(
        (key for key, own in beside.items() if own and isinstance(own, list | dict)), str(file)
    )
    return entries


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _server(entry: Any, subject: str) -> ServerConfig:
    if not isinstance(entry, dict):
        raise UsageError(f"{subject} has to be an object, as in {_EXAMPLE}.")
    given = {key: _expanded(value, subject) for key, value in entry.items() if value is not None}
    only, never = (
        {key: given.pop(key) for key in keys if key in given} for keys in (_ONLY_KEYS, _NEVER_KEYS)
    )
    _refuse_restrictions((key for key, value in given.items() if value not in ([], {}, False)), subject)
    try:
        server = ServerConfig.model_validate(given | {"only": only, "never": never})
    except ValidationError as error:
        # Pydantic's own text quotes the input, which may hold a key.
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if part not in ("only", "never"))
        reason = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{subject} is wrong{place and f' at {place}'}: {reason}.") from None
    if server.env_file:
        from_file = dotenv_values(stream=io.StringIO(read_text(server.env_file.expanduser())))
        server.env = {name: value for name, value in from_file.items() if value is not None} | server.env
    return server


def _expanded(value: Any, subject: str) -> Any:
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
