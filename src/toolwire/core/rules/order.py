"""The order that a user has given their tools. It keeps no state: the history says what has succeeded."""

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from toolwire.core.errors import UsageError


class ToolOrder:
    """Raises `UsageError` for rules that no run can meet.

    Attributes:
        names: Every tool that a rule names.
    """

    def __init__(
        self, required: Sequence[str], after: Mapping[str, Sequence[str]], final: Sequence[str]
    ) -> None:
        self.required, self.final = tuple(required), tuple(final)
        self._needs = {name: tuple(earlier) for name, earlier in after.items()}
        self.names = {*required, *final, *after, *(name for earlier in after.values() for name in earlier)}
        for name, earlier in after.items():
            if ending := sorted(set(earlier) & set(final)):
                raise UsageError(f"ToolRules: {name} has to come after {ending[0]}, which ends the run.")
        for name in final:
            self._needs[name] = self._ending_needs(name)
        try:
            TopologicalSorter(self._needs).prepare()
        except CycleError as error:
            circle = " after ".join(reversed(error.args[1]))
            raise UsageError(f"ToolRules cannot be met: they ask for {circle}.") from None

    def missing_for_call(self, name: str, succeeded: Collection[str], *, ends_run: bool = False) -> list[str]:
        """The tools that have to succeed before this one may be called."""
        needs = self._ending_needs(name) if ends_run else self._needs.get(name, ())
        return [need for need in needs if need not in succeeded]

    def missing_for_answer(self, succeeded: Collection[str]) -> list[str]:
        """The required tools that have not succeeded. An answer also has to wait for `final`."""
        return [name for name in self.required if name not in succeeded]

    def next_step(self, missing: Sequence[str], succeeded: Collection[str]) -> str:
        """The first tool on the way to `missing` that may be called now."""
        step = missing[0]
        while earlier := self.missing_for_call(step, succeeded):
            step = earlier[0]
        return step

    def _ending_needs(self, name: str) -> tuple[str, ...]:
        others = (required for required in self.required if required != name)
        return tuple(dict.fromkeys([*self._needs.get(name, ()), *others]))
