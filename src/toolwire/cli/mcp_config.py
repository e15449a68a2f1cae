"""Reads the `mcpServers` JSON that editors and desktop apps share."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self

import json5
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from toolwire.cli.files import read_text
from toolwire.errors import UsageError

# ${HOME}, ${env:HOME} and ${PORT:-8000}. One such as VS Code's ${input:key} is reported as not set.
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'


class ServerConfig(BaseModel):
    """One server's entry. Keys that only another app knows, such as `autoApprove`, are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    transport: Literal["stdio", "http", "sse"] | None = Field(
        None, validation_alias=AliasChoices("type", "transport")
    )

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
        return self


def read_servers(files: list[Path]) -> dict[str, ServerConfig]:
    """The servers that are not disabled, by name. A later file's entry replaces an earlier one's."""
    entries = {name: (file, entry) for file in files for name, entry in _entries(file).items()}
    return {
        name: _server(entry, f"The MCP server {name!r} in {file}")
        for name, (file, entry) in entries.items()
        if not (isinstance(entry, dict) and (entry.get("disabled") is True or entry.get("enabled") is False))
    }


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
    return entries


def _server(entry: Any, subject: str) -> ServerConfig:
    if not isinstance(entry, dict):
        raise UsageError(f"{subject} has to be an object, as in {_EXAMPLE}.")
    given = {key: _expanded(value, subject) for key, value in entry.items() if value is not None}
    try:
        return ServerConfig.model_validate(given)
    except ValidationError as error:
        # Pydantic's own text quotes the input, which may hold a key.
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{subject} is wrong{place and f' at {place}'}: {reason}.") from None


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
