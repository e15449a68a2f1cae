"""A node of before- or after-hooks in the user's graph, and the router that follows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from toolwire.hooks.attach.routes import HOLD, Detour, Routes
from toolwire.hooks.nodes import ROUTE_KEY, Target, join_output, node_of, split_output
from toolwire.hooks.phase import Phase
from toolwire.hooks.state_view import StateView
from toolwire.middleware.steps import Steps


@dataclass
class HookNode:
    """One node of a detour. `model` is the model node that its jumps refer to."""

    name: str
    phase: Phase
    detour: Detour
    model: str
    routes: Routes
    view: StateView

    @property
    def router_reads_state(self) -> bool:
        return bool(self.phase.jumps) or (self.phase.node.kind == "after_model" and not self._following)

    def steps(self, state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
        if HOLD in state:
            return {ROUTE_KEY: [self.detour.mark(state[HOLD], starting=True)]}
        writes, moves = split_output((yield from self.phase.steps(self.view.for_hooks(state))))
        writes = self.view.stored(writes, state)
        if marks := self.detour.marks(state):
            writes.append((ROUTE_KEY, [mark | {"starting": False} for mark in marks]))
        return join_output(writes, moves)

    def route(self, state: dict[str, Any], config: RunnableConfig) -> Steps[list[Target]]:
        routes, kind, targets = self.routes, self.phase.node.kind, self.detour.targets(state)
        if any(mark.get("starting") for mark in self.detour.marks(state)):
            return [self.name]
        if jump := state.get("jump_to"):
            if (kind, jump) == ("after_agent", "end"):
                return self.detour.towards(targets)
            entered = [node for node in map(node_of, targets) if node in routes.before_model]
            model = entered[0] if kind == "before_agent" and entered else self.model
            return (yield from routes.jump(jump, model, state, config))
        if self._following:
            return [self._following[0]]
        if kind == "after_model":
            return (yield from routes.after_reply(self.model, state, config))
        return routes.within(targets) if kind == "before_agent" else targets

    def drawn_targets(self) -> list[str]:
        routes, model = self.routes, self.model
        targets: dict[str, Sequence[Target]] = {
            "before_agent": routes.within(routes.region.crossings(inwards=True) or [model]),
            "before_model": [model],
            "after_model": routes.drawn_after(model),
            "after_agent": routes.region.crossings(inwards=False),
            "model": routes.within([model]),
            "tools": routes.tools,
            "end": routes.drawn(model, routes.after_agent.usual),
        }
        usual = self._following[:1] or targets[self.phase.node.kind]
        return [*map(node_of, usual), *(node_of(t) for jump in self.phase.jumps for t in targets[jump])]

    @property
    def _following(self) -> list[str]:
        return self.detour.nodes[self.detour.nodes.index(self.name) + 1 :]
