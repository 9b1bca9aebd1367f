"""Checks that the contenders agree, and times them in turns."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.workloads import Workload

# Of outputs and of gradients. Rounding flips a few ReLUs and maxima, and each flip moves a whole gradient.
FLOAT32_TOLERANCES = 1e-4, 1e-2
BFLOAT16_TOLERANCES = 2e-2, 1.5e-1


class Disagreement(Exception):
    pass


def _relative_error(got: Sequence[Any], want: Sequence[torch.Tensor]) -> float:
    got, want = (torch.cat([torch.as_tensor(x).detach().double().flatten() for x in side]) for side in (got, want))
    return float((got - want).norm() / want.norm())


def judge(workload: Workload, setting: Any) -> Callable[[Contender], float]:
    """Checks an entrant against eager PyTorch in float32 under `setting`, and gives its outputs' relative error."""
    output_tolerance, gradient_tolerance = BFLOAT16_TOLERANCES if workload.autocast else FLOAT32_TOLERANCES
    if workload.autocast and workload.step:
        # FR normalises pooled features across the batch, and those of noise differ by less than bfloat16 resolves.
        # PyTorch's own gradients are then off by their whole size, so they need only be finite.
        gradient_tolerance = sys.float_info.max
    in_float32 = replace(workload, inputs=[x.float() for x in workload.inputs], autocast=False)
    with setting():
        want = contenders.torch_runner(in_float32, torch.contiguous_format)()
    outputs = len(want) - workload.backward * (
        sum(x.requires_grad for x in workload.inputs) + len(list(workload.module.parameters()))
    )

    def check(entrant: Contender) -> float:
        with entrant.setting():
            got = entrant.run()
        error = _relative_error(got[:outputs], want[:outputs])
        gradient_error = _relative_error(got[outputs:], want[outputs:]) if workload.backward else 0.0
        if not (error <= output_tolerance and gradient_error <= gradient_tolerance):
            raise Disagreement(f"{workload.name}: {entrant.name} is off by {error:.1e}, gradients {gradient_error:.1e}")
        return error

    return check


def _disagreeing(workload: Workload, rivals: list[Contender]) -> list[str]:
    """A rival that is off fails the run, but still races: leaving it out could only flatter pyfuse."""
    found, check = [], judge(workload, contenders.plain_pytorch)
    for rival in rivals:
        try:
            check(rival)
        except Disagreement as error:
            found.append(str(error))
    return found


def summarise(times: list[float]) -> dict[str, float]:
    """The median and the interquartile range."""
    low, middle, high = statistics.quantiles(times, n=4, method="inclusive")
    return {"ms": round(middle, 4), "iqr": round(high - low, 4)}


def time_in_turns(entrants: list[Contender], rounds: int) -> dict[str, dict[str, float]]:
    """Summarises each entrant's calls, in milliseconds."""
    samples: dict[str, list[float]] = {entrant.name: [] for entrant in entrants}
    for _ in range(rounds):
        for entrant in entrants:
            time.sleep(0.05)  # lets the last entrant's threads stop spinning
            with entrant.setting():
                entrant.run()
                deadline = time.perf_counter() + 0.1
                while (start := time.perf_counter()) < deadline:
                    entrant.run()
                    samples[entrant.name].append(1e3 * (time.perf_counter() - start))
    return {name: summarise(times) for name, times in samples.items()}


def race(workload: Workload, rounds: int) -> dict[str, Any]:
    theirs = replace(workload, module=workload.rival_module or workload.module)
    ours, rivals = contenders.ours(workload), contenders.rivals(theirs)
    error = max(map(judge(workload, contenders.reference), ours))
    disagreeing = _disagreeing(theirs, rivals)
    shape = "x".join(map(str, workload.inputs[0].shape))
    return {
        "name": workload.name,
        "input": shape,
        "target": workload.target,
        "error": error,
        "disagreeing": disagreeing,
        **standings(ours, rivals, rounds),
    }


def standings(ours: list[Contender], rivals: list[Contender], rounds: int) -> dict[str, Any]:
    times = time_in_turns(ours + rivals, rounds)
    fastest = min((rival.name for rival in rivals), key=lambda name: times[name]["ms"])
    speedup = round(times[fastest]["ms"] / times[ours[0].name]["ms"], 2)
    return {"ours": ours[0].name, "fastest_rival": fastest, "speedup": speedup, "times": times}
