"""What the counts should reach, and whether they do."""

from typing import Any, NamedTuple

_WHOLE_SECTORS = 0.95  # of the bytes in the sectors that stores touch; the rest allows for small outputs


class Goal(NamedTuple):
    """The most that each figure of a workload may be."""

    instructions_per_pixel: float
    uncalibrated_model_us: float
    wavefronts_per_pixel: float
    launches_and_torch_ops: int | None = None
    narrow: bool = True
    """At 16 channels or fewer, where an sm_86 multiprocessor should hold two blocks of each kernel."""


# Instructions must not be bought with something else. The times and wavefronts are those of commit bb072a2, and the
# time is halved where the goal for instructions is at most a third of that commit's count.
GOALS = {
    "hpdcb16": Goal(30, 303 / 2, 11.53),
    "hpdcb32": Goal(65, 823 / 2, 32.76, narrow=False),
    "hpdcb16-train": Goal(180, 1938 / 2, 46.73),
    "cmfc": Goal(40, 281, 4.36),
    "ffb": Goal(45, 344, 6.78),
    "cmfc-train": Goal(130, 1233 / 2, 13.11),
    "ffb-train": Goal(160, 1766 / 2, 19.58),
    "bcmfifuse": Goal(520, 4518 / 2, 121.31, launches_and_torch_ops=50),
    "bcmfifuse-tf32": Goal(800, 5206, 213.14, launches_and_torch_ops=50),
    "ssim-train": Goal(25, 93, 5.35),
    "bcmfifuse-crops-train": Goal(3800, 2352 / 2, 1243.87),
}


def judge(goal: Goal, figures: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each figure that has a goal, its "value", its "limit", and whether that is "met"."""
    values = figures | {"launches_and_torch_ops": figures["launches"] + figures["torch_ops"]}
    ceilings = {name: limit for name, limit in goal._asdict().items() if name != "narrow" and limit is not None}
    verdicts = {
        name: {"value": values[name], "limit": limit, "met": round(values[name], 2) <= limit}
        for name, limit in (ceilings | {"stack_bytes": 0}).items()
    }
    floors = {"store_efficiency": _WHOLE_SECTORS} | ({"resident_blocks_sm_86": 2} if goal.narrow else {})
    return verdicts | {
        name: {"value": values[name], "limit": limit, "met": values[name] >= limit} for name, limit in floors.items()
    }
