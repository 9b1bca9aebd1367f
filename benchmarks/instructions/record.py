"""The counts that are committed, and that CI does not let rise."""

import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).parents[1] / "results" / "instructions.json"

_COUNTS = (
    "instructions_per_pixel",
    "wavefronts_per_pixel",
    "sectors_per_pixel",
    "launches",
    "torch_ops",
    "stack_bytes",
)
_TIMES = ("issue_floor_us", "uncalibrated_model_us")  # for comparing with measurements
# A few branches depend on values, whose last bits depend on the processor that ran torch's ops.
_SLACK = 1.0005

Results = dict[str, dict[str, Any]]


def read() -> dict[str, Any]:
    """The version of "nvcc" that made the machine code, and the figures of the "workloads"."""
    return json.loads(FILE.read_text())


def write(results: Results, nvcc: str) -> None:
    """Keeps the other workloads' figures if the same nvcc gave them."""
    workloads = read()["workloads"] if FILE.exists() and read()["nvcc"] == nvcc else {}
    for name, figures in results.items():
        workloads[name] = {key: round(figures[key], 4) for key in (*_COUNTS, *_TIMES)}
    FILE.write_text(json.dumps({"nvcc": nvcc, "workloads": workloads}, indent=1) + "\n")


def rises(results: Results, nvcc: str) -> list[str]:
    """A line for each count that is above its record, or has none."""
    record = read()
    recorded = record["workloads"]
    lines = [f"{name} has no record" for name in results if name not in recorded]
    lines += [
        f"{name}: {key} rose from {recorded[name][key]:g} to {figures[key]:g}"
        for name, figures in results.items()
        for key in _COUNTS
        if name in recorded and figures[key] > recorded[name][key] * _SLACK
    ]
    if lines and nvcc != record["nvcc"]:
        lines.append(f"The record is of nvcc {record['nvcc']} and this build of {nvcc}, which may be the cause.")
    return lines
