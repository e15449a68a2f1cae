"""The commands. Each imports its work only when it runs, so that `--help` is instant."""

import io
import os
import sys
import warnings
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from toolwire.cli import options as opt
from toolwire.cli.terminal import one_line, print_error, replace_closed_streams
from toolwire.core.errors import UsageError

app = Typer(help="Reliable tool calls from any model.", no_args_is_help=True, add_completion=False)


class Status(IntEnum):
    FAILED = 1
    MISUSED = 2
    PAUSED = 3
    INTERRUPTED = 130


class Decision(StrEnum):
    approve = "approve"
    reject = "reject"


@app.command()
def demo(
    question: Annotated[
        str, Argument(help="About the shop's orders or products.")
    ] = "Which city is order 1042 going to?",
    model: opt.Model = None,
    base_url: opt.BaseUrl = None,
    provider: opt.ProviderName = None,
    format: opt.FormatName = None,
    key_variable: opt.KeyVariable = None,
    api: opt.ApiName = None,
    trace: Annotated[
        bool, Option("--trace", help="Add a guard and a tool retry, and show the hooks.")
    ] = False,
) -> None:
    """Let a model answer from a small SQLite database, through LangGraph's ToolNode."""
    from toolwire.cli.demo import run_demo

    run_demo(question, opt.ModelChoice(model, base_url, provider, format, key_variable, api), trace=trace)


@app.command()
def parse(
    file: Annotated[Path | None, Argument(help="Standard input by default.", show_default=False)] = None,
    format: Annotated[str | None, Option(help="A text format, or the id of a model that writes it.")] = None,
    tools: Annotated[Path | None, Option(help="A JSON file of tool schemas, to type arguments by.")] = None,
    prompt_tail: Annotated[str, Option(help="How the prompt ended, such as '<think>'.")] = "",
) -> None:
    """Turn a saved stream, a recording or raw text into the reply, as JSON."""
    from toolwire.cli.parse import run_parse

    run_parse(file, format, tools, prompt_tail)


@app.command()
def probe(
    address: Annotated[str | None, Argument(metavar="[BASE_URL]", show_default=False)] = None,
    name: Annotated[str | None, Argument(metavar="[MODEL]", show_default=False)] = None,
    model: Annotated[str | None, Option("--model", "-m", help="The same as MODEL.")] = None,
    base_url: Annotated[str | None, Option(help="The same as BASE_URL.")] = None,
    provider: opt.ProviderName = None,
    key_variable: opt.KeyVariable = None,
    api: opt.ApiName = None,
    as_json: opt.AsJson = False,
) -> None:
    """Find out how an endpoint handles tools, and print the line that works with it."""
    from toolwire.cli.probe import run_probe

    choice = opt.ModelChoice(name or model, address or base_url, provider, None, key_variable, api)
    if not run_probe(choice, as_json=as_json):
        raise Exit(Status.FAILED)


@app.command()
def chat(
    model: opt.Model = None,
    base_url: opt.BaseUrl = None,
    provider: opt.ProviderName = None,
    format: opt.FormatName = None,
    key_variable: opt.KeyVariable = None,
    api: opt.ApiName = None,
    thinking: opt.Thinking = None,
    max_tokens: opt.MaxTokens = None,
    extra_body: opt.ExtraBody = None,
    tools: opt.Tools = None,
    mcp: opt.McpFiles = None,
    middleware: opt.Middleware = None,
    approve: opt.Approve = None,
    no_approve: opt.NoApprove = None,
    system: opt.System = None,
    thread: opt.Thread = None,
    database: opt.Database = None,
    trace: opt.ShowTrace = False,
) -> None:
    """Talk to an agent. Ctrl+C stops a turn, and Ctrl+D leaves."""
    choice = opt.AgentChoice.of(locals())
    from toolwire.cli.chat import run_chat

    run_chat(choice)


@app.command()
def run(
    question: Annotated[str | None, Argument(help="Standard input by default.", show_default=False)] = None,
    model: opt.Model = None,
    base_url: opt.BaseUrl = None,
    provider: opt.ProviderName = None,
    format: opt.FormatName = None,
    key_variable: opt.KeyVariable = None,
    api: opt.ApiName = None,
    thinking: opt.Thinking = None,
    max_tokens: opt.MaxTokens = None,
    extra_body: opt.ExtraBody = None,
    tools: opt.Tools = None,
    mcp: opt.McpFiles = None,
    middleware: opt.Middleware = None,
    approve: opt.Approve = None,
    no_approve: opt.NoApprove = None,
    decide: Annotated[Decision | None, Option(help="Answer the approval that --thread waits for.")] = None,
    system: opt.System = None,
    thread: opt.Thread = None,
    database: opt.Database = None,
    trace: opt.ShowTrace = False,
    as_json: opt.AsJson = False,
) -> None:
    """Ask an agent one question. Exits with 0 (answered), 1 (failed), 2 (misused) or 3 (paused)."""
    choice = opt.AgentChoice.of(locals())
    from toolwire.cli.run import run_once

    if not run_once(choice, question, decide.value if decide else None, as_json=as_json):
        raise Exit(Status.PAUSED)


@app.command()
def serve(
    model: Annotated[
        list[str] | None,
        Option(
            "--model", "-m", help="Send every request to this model. Left out, each request names its own."
        ),
    ] = None,
    base_url: Annotated[
        list[str] | None, Option(help="The server's address.", rich_help_panel="Model")
    ] = None,
    provider: opt.ProviderName = None,
    format: opt.FormatName = None,
    key_variable: opt.KeyVariable = None,
    api: opt.ApiName = None,
    thinking: opt.Thinking = None,
    max_tokens: opt.MaxTokens = None,
    extra_body: opt.ExtraBody = None,
    middleware: opt.Middleware = None,
    models: Annotated[
        str | None, Option(metavar="FILE|MODULE[:NAME]", help="Serve several: a dict `models`, by name.")
    ] = None,
    reask: Annotated[
        int | None, Option(min=0, help="How often to ask again after an unusable reply.", show_default="2")
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="How long the server may be silent.", show_default="600")
    ] = None,
    record: Annotated[
        str | None,
        Option(metavar="FILE", help="Append each exchange with the server, for replay and compare."),
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs a key in TOOLWIRE_SERVE_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 4000,
    workers: Annotated[int, Option(min=1, help="Processes.")] = 1,
) -> None:
    """Serve a model to any client, in chat completions, Responses and Messages."""
    from toolwire.cli.serve import ServeChoice, only, run_serve

    chosen = opt.ModelChoice(
        only(model, "--model"),
        only(base_url, "--base-url"),
        provider,
        format,
        key_variable,
        api,
        thinking=thinking,
        max_tokens=max_tokens,
        extra_body=extra_body,
    )
    run_serve(ServeChoice(chosen, middleware or [], host, models, reask, timeout, record), port, workers)


@app.command()
def compare(
    recordings: Annotated[
        list[Path], Argument(metavar="RECORDING...", help="Of `record` or `serve --record`.")
    ],
    models: Annotated[
        str | None,
        Option(metavar="FILE|MODULE[:NAME]", help="A dict `models`, by name. Left out, nothing is sent."),
    ] = None,
    samples: Annotated[int, Option(min=1, help="How often each request goes to each model.")] = 1,
    concurrency: Annotated[int, Option(min=1, help="Requests at a time, for each server.")] = 4,
    min_success: Annotated[
        float | None, Option(min=0, max=1, help="Exit with 1 if a model's share that did not fail is lower.")
    ] = None,
    as_json: opt.AsJson = False,
) -> None:
    """Show how models do on recorded requests, or what went wrong in the recording. No tool runs."""
    from toolwire.cli.compare import CompareChoice, run_compare

    if not run_compare(CompareChoice(recordings, models, samples, concurrency, as_json, min_success)):
        raise Exit(Status.FAILED)


@app.command()
def threads(
    thread: Annotated[str | None, Argument(help="Show this one.", show_default=False)] = None,
    database: opt.Database = None,
    as_json: opt.AsJson = False,
    delete: Annotated[bool, Option("--delete", help="Delete the named thread.")] = False,
) -> None:
    """List the stored conversations, or show or delete one."""
    from toolwire.cli.threads import run_threads

    run_threads(thread, database, as_json=as_json, delete=delete)


def _warning_line(message: Warning | str, *place: object, **more: object) -> str:
    """Without the file and line of toolwire's source, which say nothing to the user of a command."""
    return f"warning: {one_line(str(message))}\n"


def main() -> None:
    replace_closed_streams()
    warnings.formatwarning = _warning_line
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write any character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="toolwire")
    except SystemExit as stop:
        if stop.code == Status.INTERRUPTED:
            # An orderly exit would wait for the threads of a download or a tool.
            sys.stdout.flush()
            os._exit(Status.INTERRUPTED)
        raise
    except Exception as error:
        if os.environ.get("TOOLWIRE_DEBUG"):
            raise
        print_error(error)
        sys.exit(Status.MISUSED if isinstance(error, UsageError) else Status.FAILED)
