"""`toolwire probe`: the findings as a table or as JSON, and the line that works."""

import json
from dataclasses import asdict
from typing import Any

from rich.table import Table
from rich.text import Text

from toolwire.cli.options import ModelChoice
from toolwire.cli.probe import Probe
from toolwire.cli.terminal import console, one_line, print_json, safe
from toolwire.client.target import without_secrets
from toolwire.core.errors import UsageError
from toolwire.core.providers import PROVIDERS, for_model

_ROWS = {
    "native calls": "native_calls",
    "parallel calls": "parallel_calls",
    "calls leaked as text": "leaked_format",
    "calls with prompted tools": "prompted_format",
    "reasoning field": "reasoning_field",
    "reasoning accepted back": "reasoning_accepted_back",
    "forced choice": "forced_choice",
    "usage": "usage",
    "quirks repaired": "quirks_mended",
}
_MAY_BE_UNTRIED = ("parallel_calls", "prompted_format", "reasoning_accepted_back", "forced_choice")


def run_probe(choice: ModelChoice, *, as_json: bool) -> bool:
    """Probe and report; return whether a way was found."""
    if not (choice.base_url or choice.provider) or not choice.model:
        raise UsageError("Give an address and a model: toolwire probe http://localhost:8000/v1 MODEL")
    probe = Probe(choice)
    with console(stderr=True).status("Probing"):
        findings = asdict(probe.run())
    findings["refusals"] = findings.pop("rejected_requests")  # Its name in the JSON output.
    line = _line(probe, choice) if findings["works"] else None
    if as_json:
        print_json({**findings, "line": line})
        return line is not None
    table = Table("check", "finding")
    for label, name in _ROWS.items():
        table.add_row(label, Text(_worded(findings[name], name in _MAY_BE_UNTRIED)))
    out = console()
    out.print(table, soft_wrap=False)
    if findings["profile"]:
        out.print(f"profile={findings['profile']!r}", markup=False)
    for rejection in findings["refusals"]:
        out.print(f"refused: {one_line(rejection)}", style="dim")
    out.print(safe(line or "No way was found to get a tool call and its result through."), style="bold")
    return line is not None


def _worded(finding: Any, may_be_untried: bool) -> str:
    if isinstance(finding, bool):
        return "yes" if finding else "no"
    if finding:
        return one_line("; ".join(finding) if isinstance(finding, list) else finding)
    return "not tried" if may_be_untried else "none"


def _line(probe: Probe, choice: ModelChoice) -> str:
    arguments = {"model": _literal(choice.model)}
    if choice.base_url:
        arguments["base_url"] = _literal(without_secrets(probe.address))
    if probe.overrides:
        arguments["provider"] = _provider(probe, choice.model or "")
    elif choice.provider:
        arguments["provider"] = _literal(probe.provider.name)
    if probe.api:
        arguments["api"] = _literal(probe.api)
    if choice.key_variable:
        arguments["api_key"] = f"os.environ[{_literal(choice.key_variable)}]"
    arguments |= {name: _literal(value) for name, value in probe.settings.items()}
    return f"ChatToolwire({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _provider(probe: Probe, model: str) -> str:
    plain, used = vars(probe.provider), vars(for_model(probe.provider, model)) | probe.overrides
    changed = [f"{name}={_literal(value)}" for name, value in used.items() if value != plain[name]]
    if probe.provider.name in PROVIDERS:
        return f"Provider.named({', '.join([_literal(probe.provider.name), *changed])})"
    return f"Provider({', '.join(changed)})"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
