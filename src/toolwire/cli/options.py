"""The options that commands share, and the model that they describe."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from toolwire.core.conversation import Api
from toolwire.core.errors import UsageError

if TYPE_CHECKING:
    from toolwire.langchain.chat import ChatToolwire

_THINKING: dict[str, bool | str] = {
    "off": False,
    "false": False,
    "on": True,
    "true": True,
    **{effort: effort for effort in ("low", "medium", "high")},
}
_MODEL = "Model"
Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        help="The server's model. With no server, a hub name or a folder to run locally.",
        rich_help_panel=_MODEL,
    ),
]
BaseUrl = Annotated[str | None, Option(help="The server's address.", rich_help_panel=_MODEL)]
ProviderName = Annotated[
    str | None, Option("--provider", help="deepseek, dashscope, ollama, vllm, ...", rich_help_panel=_MODEL)
]
ApiName = Annotated[
    Api | None, Option("--api", help="The server's protocol, if not its usual one.", rich_help_panel=_MODEL)
]
FormatName = Annotated[
    str | None,
    Option("--format", help="Prompt tools in this format, or a chat template's.", rich_help_panel=_MODEL),
]
KeyVariable = Annotated[
    str | None,
    Option("--key-env", metavar="VAR", help="The variable that holds the key.", rich_help_panel=_MODEL),
]
Thinking = Annotated[
    str | None,
    Option(
        metavar="off|on|low|medium|high",
        help="Whether, or how hard, the model thinks. By default the server decides.",
        rich_help_panel=_MODEL,
    ),
]
MaxTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="The most tokens in one reply.", rich_help_panel=_MODEL)
]
ExtraBody = Annotated[
    str | None, Option(metavar="JSON", help="More fields for each request's body.", rich_help_panel=_MODEL)
]
McpFiles = Annotated[
    list[Path] | None,
    Option("--mcp", metavar="FILE", help="Use the tools of the servers in this mcpServers JSON. Repeatable."),
]
Tools = Annotated[
    list[str] | None, Option("--tools", metavar="FILE|MODULE[:NAME]", help="Load tools. Repeatable.")
]
Middleware = Annotated[
    list[str] | None,
    Option("--middleware", metavar="FILE|MODULE[:NAME]", help="Load middleware. Repeatable."),
]
Approve = Annotated[
    list[str] | None,
    Option(metavar="NAME|GLOB", help="Ask before these tools run. The thread remembers it. Repeatable."),
]
NoApprove = Annotated[
    list[str] | None, Option(metavar="NAME|GLOB", help="Stop asking about these tools. Repeatable.")
]
System = Annotated[str | None, Option(help="The system prompt. The thread remembers it; '' removes it.")]
Thread = Annotated[str | None, Option(help="Continue this stored conversation, or start it.")]
Database = Annotated[
    str | None,
    Option(
        "--db",
        envvar="TOOLWIRE_DB",
        metavar="FILE|URL",
        help="A SQLite file or a postgresql:// URL. By default, a file in your data folder.",
    ),
]
ShowTrace = Annotated[bool, Option("--trace", help="Show the hooks that ran.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass
class ModelChoice:
    model: str | None = None
    base_url: str | None = None
    provider: str | None = None
    format: str | None = None
    key_variable: str | None = None
    api: Api | None = None
    thinking: str | None = field(default=None, kw_only=True)
    max_tokens: int | None = field(default=None, kw_only=True)
    extra_body: str | None = field(default=None, kw_only=True)

    def build(self, **settings: Any) -> "ChatToolwire":
        from toolwire.langchain.chat import DEFAULT_LOCAL_MODEL, ChatToolwire

        settings = {"format": self.format, **settings}
        if self.thinking is not None:
            if self.thinking.lower() not in _THINKING:
                raise UsageError(f"--thinking takes off, on, low, medium or high, not {self.thinking!r}.")
            settings["thinking"] = _THINKING[self.thinking.lower()]
        if self.max_tokens:
            settings["max_tokens"] = self.max_tokens
        if self.extra_body is not None:
            if not (self.base_url or self.provider):
                raise UsageError("--extra-body is for a server. Give --base-url or --provider too.")
            settings["extra_body"] = _json_object(self.extra_body)
        if not (self.base_url or self.provider):
            if self.api:
                raise UsageError("--api is a server's protocol, so it needs --base-url or --provider.")
            return ChatToolwire.local(self.model or DEFAULT_LOCAL_MODEL, **settings)
        if not self.model:
            raise UsageError("Name the server's model with --model.")
        if self.key_variable:
            if not os.environ.get(self.key_variable):
                # The value is not repeated: it may be the key itself, given by mistake.
                raise UsageError("The variable that --key-env names is not set.")
            settings["api_key"] = os.environ[self.key_variable]
        return ChatToolwire(
            **{
                "model": self.model,
                "base_url": self.base_url,
                "provider": self.provider,
                "api": self.api,
                **settings,
            }
        )


def _json_object(text: str) -> dict[str, Any]:
    example = """--extra-body takes a JSON object, such as '{"top_k": 20}'"""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise UsageError(f"{example}: {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{example}.")
    return value


@dataclass
class AgentChoice:
    model: ModelChoice
    tools: list[str] = field(default_factory=list)
    middleware: list[str] = field(default_factory=list)
    approve: list[str] = field(default_factory=list)
    no_approve: list[str] = field(default_factory=list)
    system: str | None = None
    thread: str | None = None
    database: str | None = None
    trace: bool = False
    mcp: list[Path] = field(default_factory=list)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "AgentChoice":
        """From a command's parameters, which have the names of these fields and of `ModelChoice`'s."""

        def given(kind: Any) -> dict[str, Any]:
            return {
                option.name: options[option.name]
                for option in fields(kind)
                if options.get(option.name) is not None
            }

        chosen = given(cls)
        chosen["model"] = ModelChoice(**given(ModelChoice))
        return cls(**chosen)
