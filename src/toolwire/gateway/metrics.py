"""What the gateway did with a request: one line in the log, and Prometheus metrics. Never any content."""

import logging
import os
import time
from collections import Counter
from dataclasses import dataclass, field

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

from toolwire.core.assembly.assembler import LEAKED
from toolwire.core.conversation import Json, Message
from toolwire.core.history.repair import Repair

logger = logging.getLogger("toolwire.gateway")
_MOST_MODELS = 100
_LONGEST_NAME = 100
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


@dataclass
class Record:
    """What is logged and counted of one request.

    Attributes:
        model: The name of the model that was asked last, at its server.
        faults: What was repaired, asked again or given up, by its kind.
        usages: The tokens of each of the model's replies, also of those that were thrown away.
        notes: More for the log's line, such as the server's own id for a failed request.
    """

    api: str
    id: str
    model: str = ""
    status: int = 200
    faults: Counter[str] = field(default_factory=Counter)
    usages: list[Json] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    started_at: float = field(default_factory=time.monotonic)
    first_output_at: float | None = None

    def add_repair(self, repair: Repair) -> None:
        self.faults[f"repaired_{repair.kind}"] += 1
        if repair.kind == "server_tool":
            tool_name = repair.detail.partition(" ")[0]
            self.notes["left_out"] = f"{self.notes.get('left_out', '')} {tool_name}".strip()

    def add_reply(self, reply: Message) -> None:
        for call in reply.tool_calls:
            self.faults["leaked_call"] += LEAKED in call.repairs
            self.faults["repaired_call"] += bool(set(call.repairs) - {LEAKED})


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "toolwire_requests", "Requests.", ["model", "api", "status"], registry=self._registry
        )
        self._faults = prometheus.Counter(
            "toolwire_faults",
            "What was repaired, asked again or given up.",
            ["model", "kind"],
            registry=self._registry,
        )
        self._tokens = prometheus.Counter(
            "toolwire_tokens", "Tokens, of every try.", ["model", "kind"], registry=self._registry
        )
        self._seconds, self._first_seconds = (
            prometheus.Histogram(name, meaning, ["model"], buckets=_SECONDS, registry=self._registry)
            for name, meaning in (
                ("toolwire_request_seconds", "The time to a reply's end."),
                ("toolwire_first_output_seconds", "The time to a stream's first words."),
            )
        )
        self._models: set[str] = set()

    def keep(self, record: Record) -> None:
        """Count a finished request in the metrics, and log its line."""
        name = record.model[:_LONGEST_NAME]
        faults = {kind: count for kind, count in record.faults.items() if count}
        # Callers choose the names, so only those that the server knows become labels, and not too many.
        if name and record.status not in (400, 404) and len(self._models) < _MOST_MODELS:
            self._models.add(name)
        label = name if name in self._models else "other"
        self._requests.labels(label, record.api, record.status).inc()
        for kind, count in faults.items():
            self._faults.labels(label, kind).inc(count)
        seconds = time.monotonic() - record.started_at
        self._seconds.labels(label).observe(seconds)
        if record.first_output_at:
            self._first_seconds.labels(label).observe(record.first_output_at - record.started_at)
        fields = [f"id={record.id}"]
        for kind in ("input", "output"):
            count = sum(usage[f"{kind}_tokens"] for usage in record.usages)
            self._tokens.labels(label, kind).inc(max(count, 0))
            fields.append(f"{kind}_tokens={count}")
        fields += (f"{key}={note[:_LONGEST_NAME]!a}" for key, note in record.notes.items())
        fields += (f"{kind}={count}" for kind, count in sorted(faults.items()))
        logger.info("%s %a %d %.2fs %s", record.api, name, record.status, seconds, " ".join(fields))

    def exposition(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return prometheus.generate_latest(self._registry)
        of_all_workers = prometheus.CollectorRegistry()
        MultiProcessCollector(of_all_workers)  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(of_all_workers)
