"""Thins the product of a kernel test's parameters and targets. `pytest --every-case` runs it whole.

Targets come in families: the instruction sets, the interpreter's two cards, and a GPU's two. Each combination of a
test's other parameters runs on one member of each family, by a Latin square, so that every value still meets every
target. A real GPU runs all of its cases.
"""

from collections import defaultdict
from zlib import crc32

TARGET_FIXTURES = ("target", "processor", "gpu")


def family_of(target):
    return target.removesuffix("_single") if target.startswith(("emulated", "cuda")) else "cpu"


def thinned(items, pretending):
    """The items to run."""
    axes = defaultdict(list)  # each test's values of each parameter, and its targets of each family

    def place(item, axis, value):
        values = axes[item.function, axis]
        if not any(value is known for known in values):
            values.append(value)
        return next(index for index, known in enumerate(values) if known is value)

    turns = {}
    for item in items:
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        target = next((parameters.pop(name) for name in TARGET_FIXTURES if name in parameters), None)
        if target is None or not parameters or item.get_closest_marker("quick"):
            continue
        family = family_of(target)
        if family != "cuda" or pretending:
            turn = crc32(item.originalname.encode()) + sum(place(item, *named) for named in parameters.items())
            turns[item] = turn - place(item, family, target), axes[item.function, family]
    return [item for item in items if item not in turns or turns[item][0] % len(turns[item][1]) == 0]
