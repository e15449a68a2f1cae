"""`toolwire compare`: send a recording's first tries to other models, or report on the recording itself."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress, TaskID

from toolwire.cli.compare_report import Row, print_report
from toolwire.cli.terminal import console
from toolwire.client.faults import Fault
from toolwire.client.model import Model
from toolwire.client.turn import Turn
from toolwire.core.conversation import Handling, Request
from toolwire.core.deltas import EarlierTry
from toolwire.core.errors import InvalidToolCallsError, ToolwireError, UsageError
from toolwire.recording.file import read_file
from toolwire.recording.turns import Failure, RecordedTurn, TurnResult, turns_in

# After so many of these faults in a row, a server is taken to be down, and gets no more requests.
_SERVER_IS_DOWN = ("connection", "timeout", "authentication", "permission", "credit", "not_found")
_MOST_FAULTS_IN_A_ROW = 5
_MOST_RECORDED_MODELS = 100


@dataclass(frozen=True)
class CompareChoice:
    recordings: Sequence[Path]
    models: str | None
    samples: int
    concurrency: int
    as_json: bool
    min_success: float | None


def run_compare(choice: CompareChoice) -> bool:
    """Prints the report, also after Ctrl+C. Says whether every model has reached `min_success`."""
    rows: dict[str, Row] = {}
    try:
        if choice.models:
            _compare_models(choice, _load(choice.models), rows)
        else:
            _read_recordings(choice, rows)
    except KeyboardInterrupt:
        print_report(rows, as_json=choice.as_json, is_complete=False)
        raise
    print_report(rows, as_json=choice.as_json, is_complete=True)
    below = [name for name, row in rows.items() if row.success < (choice.min_success or 0)]
    if below:
        console(stderr=True).print(f"Below --min-success {choice.min_success}: {ascii(below)[1:-1]}")
    return not below


def _turns(recordings: Sequence[Path]) -> Iterator[RecordedTurn]:
    for path in recordings:
        yield from turns_in(read_file(path), str(path))


def _read_recordings(choice: CompareChoice, rows: dict[str, Row]) -> None:
    if choice.samples != 1:
        raise UsageError("--samples needs --models: a recording has one reply to each request.")
    for turn in _turns(choice.recordings):
        # Behind the gateway, callers choose the names.
        name = turn.model if turn.model in rows or len(rows) < _MOST_RECORDED_MODELS else "others"
        if name not in rows:
            rows[name] = Row(turn.model, turn.provider, compares_tools=False)
        rows[name].add(turn.result, turn)


def _load(place: str) -> dict[str, Model]:
    from toolwire.cli.loading import load_models
    from toolwire.langchain.chat import ChatToolwire
    from toolwire.langchain.settings import core_of

    models = load_models(place)
    if others := [name for name, model in models.items() if not isinstance(model, ChatToolwire)]:
        raise UsageError(
            f"The model {others[0]!r} is no ChatToolwire. Only that shows what it had to repair."
        )
    if not models:
        raise UsageError(f"The dict of models in {place} is empty.")
    return {str(name): core_of(model) for name, model in models.items()}


def _compare_models(choice: CompareChoice, models: Mapping[str, Model], rows: dict[str, Row]) -> None:
    requests = sum(1 for _ in _turns(choice.recordings))  # A fault in a file shows before anything is sent.
    total = requests * choice.samples * len(models)
    terminal = console(stderr=True)
    terminal.print(
        f"Sending {total:,} requests: {requests:,} recorded, {choice.samples} of each, to {len(models)} "
        "model(s). Second tries come on top. No tool runs."
    )
    # Models of one server take turns, so that they neither slow each other down nor reload each other.
    by_server: dict[str, list[str]] = {}
    for name, model in models.items():
        rows[name] = Row(model.name, model.source.provider.name, samples_each=choice.samples)
        by_server.setdefault(model.source.identity().get("base_url", ""), []).append(name)

    async def ask_server(names: list[str], progress: Progress, task: TaskID) -> None:
        for name in names:
            sampler = _Sampler(models[name], rows[name])
            turns = (turn for turn in _turns(choice.recordings) for _ in range(choice.samples))
            await asyncio.gather(*(sampler.run(turns, progress, task) for _ in range(choice.concurrency)))

    async def ask_all(progress: Progress) -> None:
        task = progress.add_task("Comparing", total=total)
        await asyncio.gather(*(ask_server(names, progress, task) for names in by_server.values()))

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal) as progress:
        asyncio.run(ask_all(progress))


class _Sampler:
    """Sends requests to one model, and adds each result to its row."""

    def __init__(self, model: Model, row: Row) -> None:
        self._model, self._row = model, row
        self._faults_in_a_row = 0

    async def run(self, turns: Iterator[RecordedTurn], progress: Progress, task: TaskID) -> None:
        for turn in turns:
            if self._faults_in_a_row < _MOST_FAULTS_IN_A_ROW:
                result = await self._sample(turn.asked)
            else:
                result = TurnResult(failures=[Failure("", "not_sent", "the server kept failing")])
            self._row.add(result, turn)
            progress.advance(task)

    async def _sample(self, recorded: Request) -> TurnResult:
        # The model's own settings win, and a tool that only the recorded server had is left out.
        options = {name: value for name, value in recorded.options.items() if name not in self._model.options}
        tools = [tool for tool in recorded.tools if tool.is_function]
        request = replace(
            recorded, tools=tools, options=options, handling=Handling(needs_all_calls_valid=True)
        )
        result, started = TurnResult(), time.perf_counter()
        try:
            turn = Turn(self._model, request)
            with suppress(InvalidToolCallsError):  # Each of its tries has been noted.
                async with aclosing(turn.aevents()) as batches:
                    async for events in batches:
                        for event in events:
                            if isinstance(event, EarlierTry):
                                result.add_try(event.reply, request)
                result.add_try(turn.reply, request)
        except ToolwireError as error:
            is_down = isinstance(error, Fault) and error.kind in _SERVER_IS_DOWN
            self._faults_in_a_row = self._faults_in_a_row + 1 if is_down else 0
            result.called = None
            result.failures.append(Failure("", "request_failed", str(error)[:500]))
            return result
        self._faults_in_a_row, result.seconds = 0, time.perf_counter() - started
        return result
