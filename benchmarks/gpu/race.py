"""Records, checks and times one row's contenders."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.gpu.devices import Device
from benchmarks.gpu.table import COPY_SHARE_TARGET, Row
from benchmarks.race import judge, summarise
from benchmarks.workloads import Shape, Workload

OURS = "pyfuse"


def rivals(workload: Workload) -> list[Contender]:
    return contenders.torch_rivals(workload, [("channels-last", torch.channels_last)])


def time_in_turns(entrants: list[Contender], device: Device) -> dict[str, dict[str, float]]:
    samples: dict[str, list[float]] = {entrant.name: [] for entrant in entrants}
    for _ in range(device.rounds):
        for entrant in entrants:
            with entrant.setting():
                samples[entrant.name] += device.time(entrant.run)
    return {name: summarise(times) for name, times in samples.items()}


def copy_bandwidth(device: Device) -> float:
    """In GB/s, counting the bytes read and the bytes written."""
    source, target = torch.rand(2, device.copied_bytes // 4, device=device.type)
    copy = Contender("copy", lambda: [target.copy_(source)])
    return round(2 * device.copied_bytes / time_in_turns([copy], device)["copy"]["ms"] / 1e6, 1)


def race(row: Row, shape: Shape, device: Device, copy_gb_s: float) -> dict[str, Any]:
    """A contender that fails is listed under "failures", and the rest are still timed, but not compared."""
    workload = row.workload(shape, device.type)
    ours = Contender(OURS, contenders.torch_runner(workload, torch.channels_last), device.native)
    recorded, errors, failures = [], {}, {}
    for contender in (ours, *rivals(workload)):
        with _noting_failure(contender.name, failures):
            recorded.append(device.record(contender))
    for entrant in recorded:
        truth = contenders.reference if entrant.name == OURS else contenders.plain_pytorch
        with _noting_failure(entrant.name, failures):
            errors[entrant.name] = judge(workload, truth)(entrant)
    times = time_in_turns([entrant for entrant in recorded if entrant.name not in failures], device)
    found = {"input": "x".join(map(str, workload.inputs[0].shape)), "times": times, "errors": errors}
    found["counted"] = row.counted_times(shape)
    return found | ({"failures": failures} if failures else _compare(row, workload, times, copy_gb_s))


@contextmanager
def _noting_failure(name: str, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures[name] = repr(error)


def _compare(row: Row, workload: Workload, times: dict[str, dict[str, float]], copy_gb_s: float) -> dict[str, Any]:
    rival = row.rival or min(times.keys() - {OURS}, key=lambda name: times[name]["ms"])
    speedup = times[rival]["ms"] / times[OURS]["ms"]
    share = row.maps_moved and row.maps_moved * workload.inputs[0].nbytes / times[OURS]["ms"] / 1e6 / copy_gb_s
    return {
        "rival": rival,
        "speedup": round(speedup, 2),
        "share_of_copy": share and round(share, 3),
        "target": row.target,
        "missed": speedup < row.target and (share or 0) < COPY_SHARE_TARGET,
    }
