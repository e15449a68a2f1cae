"""Fields that toolwire does not read but keeps, put together from their deltas."""

from collections import defaultdict
from typing import Any

from toolwire.core.assembly.surrogates import join_halves_within
from toolwire.core.history.content import DETAIL_TEXTS

FieldDeltas = list[dict[str, Any]]


def keep_field(deltas: FieldDeltas, name: str, value: Any) -> int:
    """Keep one delta, and return about how many characters it holds."""
    deltas.append({name: value})
    return len(value if isinstance(value, str) else repr(value))


def merged_fields(deltas: FieldDeltas) -> dict[str, Any]:
    fields = {name: _MERGERS.get(name, _merge)(values) for name, values in _by_key(deltas).items()}
    return {**join_halves_within(fields)}


def _merge(deltas: list[Any]) -> Any:
    """A value that is repeated stands once; differing strings, lists and objects are joined."""
    last = deltas[-1]
    if all(delta == last for delta in deltas):
        return last
    if any(type(delta) is not type(last) for delta in deltas):
        return last
    if isinstance(last, str):
        return _join(deltas)
    if isinstance(last, list):
        return [item for delta in deltas for item in delta]
    if isinstance(last, dict):
        return {key: _merge(values) for key, values in _by_key(deltas).items()}
    return last


def _join(deltas: list[Any]) -> str:
    return "".join(map(str, deltas))


def _by_key(deltas: list[dict[str, Any]]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for delta in deltas:
        for key, value in delta.items():
            if value is not None:
                values[key].append(value)
    return values


def _merge_details(deltas: list[Any]) -> list[Any]:
    """Neighbours of one type and index are pieces of one detail. Encrypted ones come whole."""
    runs: list[list[dict[str, Any]]] = []
    for delta in deltas:
        for item in delta if isinstance(delta, list) else [delta]:
            if not isinstance(item, dict):
                continue
            before = runs[-1][-1] if runs else None
            if before and "data" not in item and all(before.get(k) == item.get(k) for k in ("type", "index")):
                runs[-1].append(item)
            else:
                runs.append([item])
    return [
        {
            key: _join(values) if key in DETAIL_TEXTS else next(filter(None, values[::-1]), values[-1])
            for key, values in _by_key(run).items()
        }
        for run in runs
    ]


_MERGERS: dict[str, Any] = {"reasoning_details": _merge_details, "refusal": _join}
