"""A request's settings as its provider takes them. Each change is reported."""

from toolwire.core.conversation import Json
from toolwire.core.history.repair import Repair, Report
from toolwire.core.protocols.base import TOKEN_CAPS
from toolwire.core.providers import Provider
from toolwire.core.providers.thinking import with_budget_below


def fit_options(given: Json, provider: Provider, report: Report) -> Json:
    options = dict(given)

    def leave_out(name: str, reason: str) -> None:
        report(Repair("setting", 0, f"{name}={options.pop(name)!r} left out: {reason}"))

    for name, own_name in provider.renamed_options.items():
        if name in options and own_name:
            options[own_name] = options.pop(name)
        elif name in options:
            leave_out(name, "the model refuses it")
    exclusive = [name for name in provider.exclusive_options if name in options]
    for name in exclusive[1:]:
        leave_out(name, f"the model refuses it beside {exclusive[0]}")
    for name in TOKEN_CAPS:
        if type(cap := options.get(name)) is int and cap > 0:
            taken = max(provider.least_tokens, min(cap, provider.most_tokens or cap))
            if taken != cap:
                options[name] = taken
                report(Repair("setting", 0, f"{name}={cap} sent as {taken}, the nearest that is allowed"))
                _keep_budget_below(taken, options, report)
    return options


def _keep_budget_below(cap: int, options: Json, report: Report) -> None:
    thinking = options.get("thinking")
    if (lowered := with_budget_below(thinking, cap)) is not thinking:
        options["thinking"] = lowered
        report(Repair("setting", 0, f"thinking sent as {lowered}, to fit the cap"))
