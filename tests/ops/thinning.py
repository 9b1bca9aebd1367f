"""Thins the product of a kernel test's parameters and targets. `pytest --every-case` runs it whole.

Targets come in families: the instruction sets, the interpreter's two cards, and a GPU's two. Each combination of a
test's other parameters runs on one member of each family, in turn. A real GPU runs all of its cases.

The interpreter is slow, so `@pytest.mark.thinned(one_in=N)` gives it only every Nth combination, starting at a
different one for each op. N should share no factor with the number of values of the parameter that varies fastest, or
each op meets the same value every time. The pretend GPU runs the interpreter's kernels again, to try the tests'
handling of a device, so it takes a share of every test.
"""

from collections import defaultdict
from zlib import crc32

TARGET_FIXTURES = ("target", "processor", "gpu")
OP_PARAMETERS = ("case", "name")
PRETEND_ONE_IN = 2


def thinned(items, real_gpu):
    """The items to run."""
    groups = defaultdict(list)
    for item in items:
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        target = next((parameters.pop(name) for name in TARGET_FIXTURES if name in parameters), "")
        marker = item.get_closest_marker("thinned")
        options = marker.kwargs if marker else {}
        if target.startswith("cuda") or "kernels_device" in getattr(item, "fixturenames", ()):
            family, one_in = "cuda", PRETEND_ONE_IN * options.get("one_in", 1)
        elif target.startswith("emulated"):
            family, one_in = "emulated", options.get("one_in", 1)
        else:
            family, one_in = "cpu", 1
        if parameters and (not real_gpu if family == "cuda" else target):
            op = next((parameters.pop(name) for name in OP_PARAMETERS if name in parameters), None)
            groups[item.originalname, family, one_in].append((item, target, op, repr(parameters)))

    dropped = set()
    for (test, _, one_in), group in groups.items():
        targets, ops, others = (list(dict.fromkeys(row[column] for row in group)) for column in (1, 2, 3))
        one_in = min(one_in, len(ops) + len(others) - 1)  # so that some case is left
        for item, target, op, other in group:
            turn, skipped = divmod(crc32(test.encode()) + ops.index(op) + others.index(other), one_in)
            if skipped or target != targets[turn % len(targets)]:
                dropped.add(item)
    return [item for item in items if item not in dropped]
