"""Finds the part of a graph that is the agent's loop."""

from collections.abc import Collection, Iterable

from langgraph.graph import END, START

from toolwire.hooks.nodes import Builder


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
            parallel += branches if len(branches) > 1 else ()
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
        return sorted({t for source in sources for t in self._next[source] if (t in self.nodes) == inwards})

    def reached(self, starts: Iterable[str], avoiding: Collection[str] = ()) -> set[str]:
        reached, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in reached and node not in avoiding and node != END:
                reached.add(node)
                waiting += self._next.get(node, ())
        return reached
