"""What a thread of the command line remembers: its system prompt, and which tools need approval."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from langchain_core.tools import BaseTool

from toolwire.cli.options import AgentChoice
from toolwire.core.errors import UsageError

_KEY = "toolwire_settings_v1"  # in the metadata of each checkpoint
ALIASES = "toolwire_aliases"
"""In a tool's metadata: the names that it has with other MCP servers beside it, or without them."""


@dataclass(frozen=True)
class ThreadSettings:
    """`rules` say of names or globs whether they need approval. The last one that matches a tool counts."""

    system: str | None = None
    rules: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> "ThreadSettings":
        return cls(**json.loads(metadata.get(_KEY, "{}")))

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    def changed_by(self, choice: AgentChoice, tools: list[BaseTool]) -> "ThreadSettings":
        for option, patterns in (("--approve", choice.approve), ("--no-approve", choice.no_approve)):
            for pattern in patterns:
                if pattern not in self.rules and not any(_matches(pattern, tool) for tool in tools):
                    known = [tool.name for tool in tools]
                    raise UsageError(f"{option} names {pattern!r}, which is none of the tools {known}.")
        changed = self.with_rules(choice.approve, needed=True).with_rules(choice.no_approve, needed=False)
        return changed if choice.system is None else replace(changed, system=choice.system or None)

    def with_rules(self, patterns: Collection[str], *, needed: bool) -> "ThreadSettings":
        kept = {pattern: rule for pattern, rule in self.rules.items() if pattern not in patterns}
        return replace(self, rules=kept | dict.fromkeys(patterns, needed))

    def needs_approval(self, tool: BaseTool) -> bool:
        return next(
            (needed for pattern, needed in reversed(self.rules.items()) if _matches(pattern, tool)), False
        )


def _matches(pattern: str, tool: BaseTool) -> bool:
    names = (tool.name, *(tool.metadata or {}).get(ALIASES, ()))
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
