"""The order of turns that a provider accepts."""

from itertools import groupby

from toolwire.wire.content import join_contents
from toolwire.wire.messages import Message
from toolwire.wire.pairing import Exchange, Repair, Report
from toolwire.wire.providers import Provider

_SYSTEM_ROLES = ("system", "developer")
_BRIDGE = "Done."


def arrange(exchanges: list[Exchange], provider: Provider, report: Report) -> list[Exchange]:
    exchanges = [exchange for exchange in exchanges if _has_substance(exchange, report)]
    if provider.system_rule == "first":
        exchanges = _system_first(exchanges, report)
    if not provider.user_after_tool:
        exchanges = _bridged(exchanges, report)
    return _alternating(exchanges, report) if provider.alternating_roles else exchanges


def _has_substance(exchange: Exchange, report: Report) -> bool:
    message = exchange.message
    if (
        message.role != "assistant"
        or message.content
        or message.calls
        or "function_call" in message.provider_fields
    ):
        return True
    if refusal := message.provider_fields.get("refusal"):
        message.content = str(refusal)
        return True
    report(Repair("empty_turn", exchange.position, "dropped: it has neither content nor calls"))
    return False


def _system_first(exchanges: list[Exchange], report: Report) -> list[Exchange]:
    system = [exchange for exchange in exchanges if exchange.message.role in _SYSTEM_ROLES]
    if not system:
        return exchanges
    for exchange in system:
        if exchange is not exchanges[0]:
            report(Repair("system_message", exchange.position, "moved into the one leading system message"))
    return [_merged(system), *(other for other in exchanges if other.message.role not in _SYSTEM_ROLES)]


def _bridged(exchanges: list[Exchange], report: Report) -> list[Exchange]:
    bridged: list[Exchange] = []
    for exchange in exchanges:
        if exchange.message.role == "user" and bridged and bridged[-1].results:
            report(Repair("role_order", exchange.position, "put an assistant turn between a result and this"))
            bridged.append(Exchange(exchange.position, Message("assistant", _BRIDGE), []))
        bridged.append(exchange)
    return bridged


def _alternating(exchanges: list[Exchange], report: Report) -> list[Exchange]:
    merged = []
    # A turn with calls is followed by its results, so it has no neighbour to merge with.
    for _, group in groupby(
        exchanges, lambda exchange: id(exchange) if exchange.results else exchange.message.role
    ):
        run = list(group)
        for exchange in run[1:]:
            report(Repair("role_order", exchange.position, "merged into the turn before it"))
        merged.append(_merged(run))
    return merged


def _merged(run: list[Exchange]) -> Exchange:
    if len(run) > 1:
        run[0].message.content = join_contents([exchange.message.content for exchange in run])
    return run[0]
