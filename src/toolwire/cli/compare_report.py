"""The figures of `toolwire compare`, kept in bounded memory, and their table and JSON."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, get_args

from rich.table import Table

from toolwire.cli.terminal import console, one_line, print_json
from toolwire.core.conversation import Json
from toolwire.core.providers import PROVIDERS
from toolwire.recording.turns import Outcome, RecordedTurn, TurnResult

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
            if key not in self.failures and len(self.failures) >= _MOST_KEPT_FAILURES:  # Made-up names.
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
            {"tool": key[0] or None, "cause": key[1], "count": count}
            | dict(zip(("example", "request"), self.examples[key], strict=True))
            for key, count in self.failures.most_common(_SHOWN_FAILURES)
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

    def _seconds(self, share: float) -> float | None:
        left = self.time_steps.total() * share
        for step, count in sorted(self.time_steps.items()):
            if (left := left - count) <= 0:
                return round(_TIME_STEP**step, 3)
        return None


def _interval(count: int, total: int, samples_each: int) -> list[float] | None:
    """Wilson's interval. The samples of one request are alike, so each request counts once."""
    if not total:
        return None
    share, weight = count / total, _Z**2 / max(total / samples_each, 1)
    spread = math.sqrt(share * (1 - share) * weight + weight**2 / 4)
    return [round((share + weight / 2 + sign * spread) / (1 + weight), 4) + 0.0 for sign in (-1, 1)]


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
    shares = [*_OUTCOMES, *(["same_tools"] if any(row.compares_tools for row in rows.values()) else ())]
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
