"""JSON values out of a fuzzer's bytes, mostly made of words that the code under test looks for."""

SCALARS = [None, True, False, 0, 1, 2, -1, 10**30, 1.5, float("nan"), "", " ", "\ud83d", "\ude00", "é"]


def value(data, keys, words, depth=0):
    kind = data.ConsumeIntInRange(0, 7 if depth < 5 else 4)
    if kind == 0:
        return data.PickValueInList(SCALARS)
    if kind <= 3:
        return data.PickValueInList(words)
    if kind == 4:
        return data.ConsumeUnicode(data.ConsumeIntInRange(0, 12))
    items = [value(data, keys, words, depth + 1) for _ in range(data.ConsumeIntInRange(0, 3))]
    return items if kind == 5 else {data.PickValueInList(keys): item for item in items}


def damage(data, node, keys, words):
    """Put a made-up value somewhere inside `node`, so that inputs stay close to real ones."""
    places = list(node) if isinstance(node, dict) else list(range(len(node)))
    place = data.PickValueInList(places) if places else None
    if place is not None and isinstance(node[place], (dict, list)) and data.ConsumeIntInRange(0, 3):
        damage(data, node[place], keys, words)
    elif isinstance(node, dict) and (place is None or data.ConsumeBool()):
        node[data.PickValueInList(keys)] = value(data, keys, words)
    elif place is not None:
        node[place] = value(data, keys, words)


def strings(node):
    """Every key and text in a JSON value."""
    if isinstance(node, dict):
        yield from node
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from [inner] if isinstance(inner, str) else strings(inner)
