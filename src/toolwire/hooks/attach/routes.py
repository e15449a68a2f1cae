"""Decides where a run goes next, once there are hook nodes between the user's nodes."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from toolwire.core.errors import UsageError
from toolwire.hooks.checks import Checks
from toolwire.hooks.nodes import (
    ROUTE_KEY,
    Builder,
    Target,
    as_list,
    goto_targets,
    invoked,
    node_of,
    output_items,
)
from toolwire.hooks.plan import Plan
from toolwire.hooks.state_view import StateView
from toolwire.middleware.messages import last_reply, open_calls, up_to_reply
from toolwire.middleware.steps import Steps

# A Send to a model or tools node is wrapped as {SENT: payload}, to tell the payload from the graph's state.
SENT = "toolwire_sent"
# A router cannot write state. So it sends {HOLD: targets} to a detour's first node, which stores the
# targets under ROUTE_KEY and then runs again as usual.
HOLD = "toolwire_hold"


class Region:
    """The named nodes, and the nodes between them.

    `before_agent` runs when a run enters the region, and `after_agent` when it leaves. In
    `START → prepare → chat ⇄ act, chat → report`, the region is `chat` and `act`.
    """

    def __init__(self, graph: Builder, named: Collection[str]) -> None:
        self._graph = graph
        sources = [START, *graph.nodes]
        self._next = {source: self.known_targets(source) for source in sources}
        leading_back = {*named, *filter(self.may_lead_anywhere, graph.nodes)}
        while more := {node for node in graph.nodes if self._next[node] & leading_back} - leading_back:
            leading_back |= more
        # Parallel branches would each enter the region, so it starts where they split or before their join.
        parallel = [start for starts, end in graph.waiting_edges if end in leading_back for start in starts]
        for source in sources:
            branches = leading_back.intersection(self.static_targets(source))
            if len(branches) > 1:
                parallel += branches
        before = self.reached([START], avoiding=named) - self.reached([*named, *parallel])
        self.nodes = (leading_back | set(parallel)) - before

    def known_targets(self, source: str) -> set[str]:
        """Where `source` is declared to lead."""
        targets = {*self.static_targets(source), *self.join_targets(source)}
        for branch in self._graph.branches.get(source, {}).values():
            targets.update((branch.ends or {}).values())
        if node := self._graph.nodes.get(source):
            targets.update(node.ends or ())
        return targets

    def static_targets(self, source: str) -> list[str]:
        return sorted(target for start, target in self._graph.edges if start == source)

    def join_targets(self, source: str) -> list[str]:
        return [target for starts, target in self._graph.waiting_edges if source in starts]

    def may_lead_anywhere(self, source: str) -> bool:
        """True if `source` has a router without a path map."""
        return any(branch.ends is None for branch in self._graph.branches.get(source, {}).values())

    def crossings(self, *, inwards: bool) -> list[str]:
        """The nodes that a run is declared to reach when it enters, or when it leaves, the region."""
        sources = [source for source in self._next if (source in self.nodes) != inwards]
        return sorted(
            {
                target
                for source in sources
                for target in self._next[source]
                if (target in self.nodes) == inwards
            }
        )

    def reached(self, starts: Iterable[str], avoiding: Collection[str] = ()) -> set[str]:
        """The nodes that declared edges lead to from `starts`, without passing a node of `avoiding`."""
        reached, waiting = set(), list(starts)
        while waiting:
            node = waiting.pop()
            if node not in reached and node not in avoiding and node != END:
                reached.add(node)
                waiting += self._next.get(node, ())
        return reached


@dataclass
class Detour:
    """The nodes of one phase, which a run passes on the way to its targets.

    For example, `act → chat` becomes `act → hooks.before_model → chat`. The usual targets (here `chat`)
    are known when the graph is built. Other targets are carried in the state, under `ROUTE_KEY`.
    """

    nodes: list[str] = field(default_factory=list)
    usual: list[Target] = field(default_factory=list)
    # What the names of the nodes start and end with, whichever middleware they hold.
    prefix: str = ""
    kind: str = ""

    def towards(self, targets: list[Target]) -> list[Target]:
        """Where to go in order to reach `targets` by way of this detour."""
        if not self.nodes:
            return targets
        return [self.nodes[0] if targets == self.usual else Send(self.nodes[0], {HOLD: targets})]

    def mark(self, targets: Sequence[Target], **flags: bool) -> dict[str, Any]:
        """An entry for `ROUTE_KEY`, which remembers where the run goes after this detour."""
        return {"detour": self.nodes[:1], "to": list(targets), **flags}

    def marks(self, state: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The state's entries under `ROUTE_KEY` that belong to this detour."""
        return [mark for mark in state.get(ROUTE_KEY, ()) if self._is_named_by(mark.get("detour"))]

    def _is_named_by(self, first_node: list[str] | None) -> bool:
        """Whether a mark is this detour's. Only prefix and phase count, since middleware can change."""
        if not first_node or not self.nodes:
            return first_node == self.nodes
        return first_node[0].startswith(self.prefix) and first_node[0].endswith(f".{self.kind}")

    def targets(self, state: Mapping[str, Any]) -> list[Target]:
        """Where the run goes after this detour."""
        marks = self.marks(state)
        return [target for mark in marks for target in mark["to"]] if marks else self.usual


class Routes:
    """The routes of the user's graph, with the hooks' detours added. The graph is only read here."""

    def __init__(
        self, graph: Builder, view: StateView, checks: Checks, plan: Plan, models: list[str], tools: list[str]
    ) -> None:
        self.region = Region(graph, [*models, *tools])
        self.before_agent = Detour(usual=_if_only_one(self.region.crossings(inwards=True)))
        self.after_agent = Detour(usual=_if_only_one(self.region.crossings(inwards=False)))
        self.before_model = {model: Detour(usual=[model]) for model in models}
        self.after_model = {model: Detour() for model in models}
        self._graph = graph
        self._view = view
        self._checks = checks
        self.tools = tools
        # The nodes that a run reaches after the loop. Those behind a Command are learnt as it runs.
        self._after_loop = self.region.reached(self.region.crossings(inwards=False), self.region.nodes)
        self._wraps_tools = bool(plan.hooks["wrap_tool_call"])
        self._approvers = [hook.approver for hook in plan.hooks["wrap_tool_call"] if hook.approver]
        # A resume runs a whole task again, so a call that a wrapper may pause needs a task of its own.
        self.call_by_call = any(hook.pauses_per_call for hook in plan.hooks["wrap_tool_call"])

    def redirect(self, source: str, targets: Iterable[Target], *, may_leave: bool = True) -> list[Target]:
        """Where the run goes instead of from `source` straight to `targets`.

        `may_leave` is False if `source` has other routes, which decide whether the loop ends.
        """
        targets = [target for target in targets if target != END]
        inner = [target for target in targets if node_of(target) in self.region.nodes]
        if source not in self.region.nodes:
            if inner and self.before_agent.nodes:
                return [
                    *(target for target in targets if target not in inner),
                    *self.before_agent.towards(inner),
                ]
        elif not inner and may_leave and self.region.nodes.isdisjoint(self.region.join_targets(source)):
            return self.after_agent.towards(targets)
        return self.within(targets)

    def from_input(self, targets: list[Target]) -> list[Target]:
        """Where a `Command(goto=...)` leads that is given as the graph's input."""
        for send in (target for target in targets if isinstance(target, Send)):
            hooks = self.before_model.get(send.node)
            if hooks and (hooks.nodes or self.before_agent.nodes):
                raise UsageError(
                    f"A Send to {send.node!r} as the input would take its payload past the hooks. "
                    f"Use Command(goto={send.node!r}, update=...)."
                )
        return self.redirect(START, targets)

    def redirect_commands(self, source: str, output: Any, *, follows_edges: bool) -> Any:
        """A node's output, with its `Command(goto=...)` redirected. An error handler follows no edges."""
        items = output_items(output)
        targets = goto_targets(items)
        has_edges = follows_edges and bool(
            self.region.static_targets(source) or self._graph.branches.get(source)
        )
        if (has_edges and not targets) or any(isinstance(item, Command) and item.graph for item in items):
            return output
        self._check_return(source, targets)
        redirected = self.redirect(source, targets, may_leave=not has_edges)
        if redirected == [target for target in targets if target != END]:
            return output
        kept = [replace(item, goto=()) if isinstance(item, Command) else item for item in items]
        return [*kept, Command(goto=redirected)]

    def by_branch(
        self, source: str, branch: Any, state: Any, config: RunnableConfig, *, may_leave: bool
    ) -> Steps[list[Target]]:
        """One of the user's conditional edges, redirected."""
        return self.redirect(source, (yield from _chosen_by(branch, state, config)), may_leave=may_leave)

    def within(self, targets: Sequence[Target]) -> list[Target]:
        """The targets, with each model node behind its `before_model` hooks."""
        routed: list[Target] = []
        sends: dict[str, list[Target]] = {}
        for target in targets:
            if isinstance(target, str) and target in self.before_model:
                routed += self.before_model[target].towards([target])
            elif isinstance(target, str):
                routed.append(target)
            elif target.node in self.before_model:
                sends.setdefault(target.node, []).append(_marked(target))
            else:
                routed.append(_marked(target) if target.node in self.tools else target)
        for model, payloads in sends.items():
            if self.before_model[model].nodes:
                self._checks.warn(
                    f"{model!r} was given a Send. Its before_model hooks see the graph's state, and not the "
                    "Send's payload. Lead to the node by its name, or use a wrap_model_call hook."
                )
            routed += self.before_model[model].towards(payloads)
        return routed

    def after_reply(
        self, model: str, state: Mapping[str, Any], config: RunnableConfig
    ) -> Steps[list[Target]]:
        """Ask the user's routers where to go from `model`, now that the hooks have seen its reply."""
        if jump := state.get("jump_to"):  # written by a wrapper's Command
            return (yield from self.jump(jump, model, state, config))
        marks = self.after_model[model].marks(state)
        history = self._view.history(state)
        reply, following = last_reply(history)
        waiting = open_calls(history)
        rerouted = reply is not None and not any(mark.get("own_ending") for mark in marks)
        if reply and rerouted and following:
            # Routers look at the last message, where a hook may have put a rejection.
            state = {**state, self._view.key: up_to_reply(history, waiting or reply.tool_calls)}
        targets = [target for mark in marks for target in mark["to"]]
        targets += yield from self._by_edges(model, state, config)
        self._check_return(model, targets)
        if reply and reply.tool_calls and rerouted:
            if not targets and not self._graph.branches.get(model):  # a wrapper answered for the node
                targets += self._tools_for(model, waiting)
            if not waiting and (outer := self._outside(targets)) != targets:
                targets = [*outer, model]  # Hooks have answered every call, so the model is asked again.
        if waiting and self._wraps_tools and not self.tools:
            self._checks.warn(
                f"{model!r} made a tool call, and no tools node is named, so wrap_tool_call hooks and the "
                "edits of an approval have no effect. Name the node that runs calls in attach(tools=...).",
                is_unsafe=any(
                    call["name"] in approver.interrupt_on for approver in self._approvers for call in waiting
                ),
            )
        return self.redirect(model, self._split_by_call(targets, waiting))

    def jump(
        self, target: str, model: str, state: Mapping[str, Any], config: RunnableConfig
    ) -> Steps[list[Target]]:
        """Where a hook's `jump_to` leads."""
        history = self._view.history(state)
        if target == "model":
            return self.within([model])
        if target == "tools":
            waiting = open_calls(history)
            return self.within(self._split_by_call(self._tools_for(model, waiting), waiting))
        # The target is "end". The run goes on as after a final answer, but only to nodes outside the loop.
        known = self.region.known_targets(model) - {*self.tools, *self.region.join_targets(model)}
        targets = _if_only_one(known)
        reply, following = last_reply(history)
        if reply and not following and not reply.tool_calls and self._graph.branches.get(model):
            with suppress(LookupError):  # the router reads a key that the skipped node would have written
                targets = yield from self._by_edges(model, state, config)
        return self.after_agent.towards([target for target in self._outside(targets) if target != END])

    def drawn(self, source: str, targets: Iterable[Target]) -> list[str]:
        """The nodes to draw in the place of `targets`."""
        redirected = [self.redirect(source, [target]) or [END] for target in list(targets) or [END]]
        return list(dict.fromkeys(node_of(target) for targets in redirected for target in targets))

    def drawn_after(self, model: str) -> list[str]:
        known = sorted(self.region.known_targets(model).difference(self.region.join_targets(model)))
        guessed = [*self.tools, END] if self.region.may_lead_anywhere(model) else []
        after_rejection = [model] if self.tools and self.after_model[model].nodes else []
        targets = [*known, *guessed] or [END]
        return self.drawn(model, [*targets, *after_rejection])

    def _check_return(self, source: str, targets: list[Target]) -> None:
        """Warn if an undeclared `Command` leads back into the loop, which runs the agent hooks again."""
        back = sorted(
            self.region.nodes.intersection(map(node_of, targets)) - self.region.known_targets(source)
        )
        has_agent_hooks = self.before_agent.nodes or self.after_agent.nodes
        if source in self.region.nodes or source in self._after_loop:
            self._after_loop |= self.region.reached(map(node_of, self._outside(targets)), self.region.nodes)
        if back and has_agent_hooks and source in self._after_loop:
            self._checks.warn(
                f"{source!r} led back to {back[0]!r} with a Command that the graph does not declare, so the "
                "before_agent and after_agent hooks run again. "
                f"Declare it: add_node({source!r}, ..., destinations=({back[0]!r}, ...))."
            )

    def _by_edges(self, model: str, state: Mapping[str, Any], config: RunnableConfig) -> Steps[list[Target]]:
        """The targets that the user's edges and routers choose after `model`."""
        targets: list[Target] = [*self.region.static_targets(model)]
        for branch in self._graph.branches.get(model, {}).values():
            schema = branch.input_schema or self._graph.nodes[model].input_schema
            targets += yield from _chosen_by(branch, self._view.for_node(schema, state), config)
        return targets

    def _tools_for(self, model: str, calls: Sequence[Any]) -> list[Target]:
        """The tools node that fits best: one that `model` leads to, and that has the tools of `calls`."""

        def fit(name: str) -> tuple[bool, bool]:
            node = self._graph.nodes[name].runnable
            lacks_tool = isinstance(node, ToolNode) and any(
                call["name"] not in node.tools_by_name for call in calls
            )
            return not lacks_tool, name in self.region.known_targets(model)

        return [max(self.tools, key=fit)] if self.tools else []

    def _split_by_call(self, targets: list[Target], calls: Sequence[Any]) -> list[Target]:
        """If a wrapper may pause for one call, replace each tools node with one `Send` for each call."""
        if not self.call_by_call or len(calls) < 2:
            return targets
        split: list[Target] = []
        for target in targets:
            if isinstance(target, str) and target in self.tools:
                split += [Send(target, [call]) for call in calls]
            else:
                split.append(target)
        return split

    def _outside(self, targets: list[Target]) -> list[Target]:
        return [target for target in targets if node_of(target) not in self.region.nodes]


def _chosen_by(branch: Any, state: Any, config: RunnableConfig) -> Steps[list[Target]]:
    """The targets that one of the user's conditional edges chooses."""
    chosen = as_list((yield from invoked(branch.path, state, config)))
    if not branch.ends and None in chosen:
        raise UsageError(f"The router {branch.path.name!r} returned None. Return the name of a node, or END.")
    return [branch.ends[key] if branch.ends and not isinstance(key, Send) else key for key in chosen]


def _if_only_one(targets: Collection[str]) -> list[Target]:
    """The target as a list, if there is exactly one and it is not END. Otherwise an empty list."""
    return [target for target in targets if target != END] if len(targets) == 1 else []


def _marked(send: Send) -> Send:
    """A copy of the `Send` with its payload wrapped under `SENT`."""
    marked = copy.copy(send)
    marked.arg = {SENT: send.arg}
    return marked
