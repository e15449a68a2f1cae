"""What the gateway did with a request: one line in the log, and Prometheus counters. Never any content."""

import logging
import os
import time
from collections import Counter
from dataclasses import dataclass, field

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

from toolwire.assembly.assembler import LEAKED
from toolwire.conversation import Message
from toolwire.history.repair import Repair

logger = logging.getLogger("toolwire.gateway")
_MOST_MODELS = 100
_LONGEST_NAME = 100


@dataclass
class Record:
    """One request. `faults` counts what was repaired, asked again or given up, by its kind."""

    api: str
    model: str = ""
    status: int = 200
    faults: Counter[str] = field(default_factory=Counter)
    started_at: float = field(default_factory=time.monotonic)

    def add_repair(self, repair: Repair) -> None:
        self.faults[f"repaired_{repair.kind}"] += 1

    def add_reply(self, reply: Message) -> None:
        for call in reply.tool_calls:
            self.faults["leaked_call"] += LEAKED in call.repairs
            self.faults["repaired_call"] += bool(set(call.repairs) - {LEAKED})
        self.faults["dropped_invalid_call"] += len(reply.invalid_calls)


class Recorder:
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
        self._models: set[str] = set()

    def keep(self, record: Record) -> None:
        name, faults = record.model[:_LONGEST_NAME], +record.faults
        # Callers choose the names, so only those that the server knows become labels, and not too many.
        if record.status not in (400, 404) and len(self._models) < _MOST_MODELS:
            self._models.add(name)
        label = name if name in self._models else "other"
        self._requests.labels(label, record.api, record.status).inc()
        for kind, count in faults.items():
            self._faults.labels(label, kind).inc(count)
        listed = "".join(f" {kind}={count}" for kind, count in sorted(faults.items()))
        logger.info(
            "%s %a %d %.2fs%s", record.api, name, record.status, time.monotonic() - record.started_at, listed
        )

    def exposition(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return prometheus.generate_latest(self._registry)
        of_all_workers = prometheus.CollectorRegistry()
        MultiProcessCollector(of_all_workers)  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(of_all_workers)
