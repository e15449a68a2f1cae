"""Takes out of LangChain's graph the routing that cannot have an effect."""

from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.graph.state import CompiledStateGraph

Agent = CompiledStateGraph[Any, Any, Any, Any]


class _Always(Runnable[Any, Any]):
    def __init__(self, target: object) -> None:
        self._target = target

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._target

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._target


def trimmed(agent: Agent, *, only_tools_answer: bool) -> Agent:
    """The same agent, less two things that a loop with tools has no use for.

    For any wrapper, LangChain adds an edge from the model back to the start of the loop, which is
    never taken if `only_tools_answer` calls. And it reads the whole state to choose the edge out of
    the tools node, even where there is one; that takes as long as our wrapper does.
    """
    builder = agent.builder
    if "tools" not in builder.nodes:
        return agent
    if only_tools_answer:
        (from_model,) = builder.branches["model"].values()
        assert from_model.ends
        from_model.ends.popitem()

    ((name, from_tools),) = builder.branches["tools"].items()
    if len(targets := list(from_tools.ends or ())) > 1:
        return agent.copy({"nodes": builder.compile().nodes})
    del builder.branches["tools"]
    compiled = builder.compile()
    compiled.attach_branch("tools", name, from_tools._replace(path=_Always(targets[0])), with_reader=False)
    builder.branches["tools"][name] = from_tools
    return agent.copy({"nodes": compiled.nodes})
