"""`toolwire compare`: send a recording's first tries to other models, or report on the recording itself."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from rich.progress import MofNCompleteColumn, Progress, TaskID
from rich.table import Table

from toolwire.cli.terminal import console, one_line, print_json
from toolwire.client.faults import Fault
from toolwire.client.model import Model
from toolwire.client.turn import Turn
from toolwire.core.conversation import Handling, Json, Request
from toolwire.core.deltas import EarlierTry
from toolwire.core.errors import InvalidToolCallsError, ToolwireError, UsageError
from toolwire.core.providers import PROVIDERS
from toolwire.recording.file import read_file
from toolwire.recording.turns import Failure, Outcome, RecordedTurn, TurnResult, turns_in

# The figures of `toolwire compare`, kept in bounded memory, and their table and JSON.

_OUTCOMES: tuple[str, ...] = get_args(Outcome)
_Z = 1.96  # For intervals of 95%.
# Times are counted in steps of 1%, so that their number does not grow with the recording.
_TIME_STEP = 1.01
_MOST_KEPT_FAILURES = 1000
_SHOWN_FAILURES = 5


@dataclass
class Row:
    """One model's results.

    Attributes:
        samples_each: How often each request is sent.
        compares_tools: The replies are new ones, which may call other tools than the recorded ones did.
    """

    model: str
    provider: str
    samples_each: int = 1
    compares_tools: bool = True
    counts: Counter[str] = field(default_factory=Counter)
    cost: float | None = None
    time_steps: Counter[int] = field(default_factory=Counter)
    failures: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)

    def add(self, result: TurnResult, recorded: RecordedTurn) -> None:
        counts = self.counts
        counts[result.outcome] += 1
        if recorded.result.called is not None:
            counts["comparable"] += 1
            counts["same_tools"] += result.called == recorded.result.called
        for usage in result.usages:
            counts["input_tokens"] += usage["input_tokens"]
            counts["output_tokens"] += usage["output_tokens"]
        if costs := result.costs or _listed_costs(self.model, self.provider, result.usages):
            self.cost = (self.cost or 0) + sum(costs)
        if result.seconds:
            self.time_steps[round(math.log(result.seconds, _TIME_STEP))] += 1
        for failure in result.failures:
            key = failure.tool, failure.cause
            # A model can invent any number of tool names, so beyond a limit only the cause is counted.
            if key not in self.failures and len(self.failures) >= _MOST_KEPT_FAILURES:
                key = "", failure.cause
            self.failures[key] += 1
            self.examples.setdefault(key, (failure.example, recorded.place))

    @property
    def samples(self) -> int:
        return sum(self.counts[outcome] for outcome in _OUTCOMES)

    @property
    def success(self) -> float:
        return 1 - self.counts["failed"] / self.samples if self.samples else 0

    def summary(self) -> Json:
        counts = self.counts
        totals = dict.fromkeys(_OUTCOMES, self.samples) | {"same_tools": counts["comparable"]}
        failures = [
            self._failure_summary(tool, cause, count)
            for (tool, cause), count in self.failures.most_common(_SHOWN_FAILURES)
        ]
        return {
            "samples": self.samples,
            **{name: counts[name] for name in (*totals, "comparable", "input_tokens", "output_tokens")},
            "intervals": {
                name: _interval(counts[name], total, self.samples_each) for name, total in totals.items()
            },
            "median_seconds": self._seconds(0.5),
            "p95_seconds": self._seconds(0.95),
            "cost": self.cost,
            "failures": failures,
        }

    def _failure_summary(self, tool: str, cause: str, count: int) -> Json:
        example, request = self.examples[tool, cause]
        return {"tool": tool or None, "cause": cause, "count": count, "example": example, "request": request}

    def _seconds(self, share: float) -> float | None:
        """The quantile of the times: `share=0.5` gives the median."""
        left = self.time_steps.total() * share
        for step, count in sorted(self.time_steps.items()):
            left -= count
            if left <= 0:
                return round(_TIME_STEP**step, 3)
        return None


def _interval(count: int, total: int, samples_each: int) -> list[float] | None:
    """Wilson's score interval. Samples of one request are correlated, so each request counts once."""
    if not total:
        return None
    share, weight = count / total, _Z**2 / max(total / samples_each, 1)
    spread = math.sqrt(share * (1 - share) * weight + weight**2 / 4)
    bounds = ((share + weight / 2 + sign * spread) / (1 + weight) for sign in (-1, 1))
    return [round(bound, 4) + 0.0 for bound in bounds]  # Adding 0.0 turns -0.0 into 0.0.


def _listed_costs(model: str, provider: str, usages: list[Json]) -> list[float]:
    """In dollars, by the list prices of genai-prices. Empty for a model that has none."""
    if not (listed_as := _price_list(model, provider)):
        return []
    from genai_prices import Usage, calc_price

    costs = []
    for usage in usages:
        cached = usage.get("input_token_details", {})
        tokens = Usage(
            input_tokens=usage["input_tokens"],
            output_tokens=usage["output_tokens"],
            cache_read_tokens=cached.get("cache_read", 0),
            cache_write_tokens=cached.get("cache_creation", 0),
        )
        with suppress(ValueError):  # The server's counts do not add up.
            costs.append(float(calc_price(tokens, model, provider_id=listed_as).total_price))
    return costs


@lru_cache(maxsize=256)
def _price_list(model: str, provider: str) -> str | None:
    """The provider's id in genai-prices, if that lists a price for the model."""
    described = PROVIDERS.get(provider)
    if described is None or described.self_hosted:
        return None
    from genai_prices import Usage, calc_price

    with suppress(LookupError, ValueError):
        return calc_price(Usage(), model, provider_id=described.profile_id or described.name).provider.id
    return None


def print_report(rows: Mapping[str, Row], *, as_json: bool, is_complete: bool) -> None:
    summaries = {name: row.summary() for name, row in rows.items()}
    if as_json:
        print_json({"complete": is_complete, "models": summaries})
        return
    shares = list(_OUTCOMES)
    if any(row.compares_tools for row in rows.values()):
        shares.append("same_tools")
    headers = [name.replace("_", " ") for name in shares]
    table = Table("model", "samples", *headers, "seconds\nmedian, p95", "tokens\nin, out", "cost", box=None)
    for name, summary in summaries.items():
        seconds = (summary["median_seconds"], summary["p95_seconds"])
        table.add_row(
            one_line(name, 60),
            f"{summary['samples']:,}",
            *(_share(summary, share) for share in shares),
            "-" if None in seconds else "{:.2f}, {:.2f}".format(*seconds),
            f"{summary['input_tokens']:,}, {summary['output_tokens']:,}",
            "-" if summary["cost"] is None else f"${summary['cost']:.4f}",
        )
    terminal = console()
    terminal.width = max(
        terminal.width, terminal.measure(table, options=terminal.options.update_width(1000)).maximum
    )
    terminal.print(table)
    terminal.print("\nIn brackets: the 95% confidence interval." + ("" if is_complete else " Stopped early."))
    for name, summary in summaries.items():
        if summary["failures"]:
            terminal.print(f"\nWhat fails most for {one_line(name, 60)}:")
        for failure in summary["failures"]:
            what = " ".join(filter(None, (failure["tool"], failure["cause"])))
            terminal.print(
                one_line(f"{failure['count']:,} x {what} ({failure['request']}): {failure['example']}", 400)
            )


def _share(summary: Mapping[str, Any], name: str) -> str:
    if (interval := summary["intervals"][name]) is None:
        return "-"
    total = summary["comparable" if name == "same_tools" else "samples"]
    return f"{summary[name] / total:.0%} ({interval[0] * 100:.0f}-{interval[1] * 100:.0f})"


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
    """Print the report, even after Ctrl+C, and return whether every model has reached `min_success`."""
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
        # In a gateway's recording the clients have chosen the names, so the number of rows is limited.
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
    requests = sum(1 for _ in _turns(choice.recordings))  # So a damaged file fails before any request.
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
        self._faults_in_a_row = 0
        result.seconds = time.perf_counter() - started
        return result
