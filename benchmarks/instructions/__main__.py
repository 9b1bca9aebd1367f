"""Counts what pyfuse's sm_90 kernels do in each workload, without a GPU."""

import argparse
import json
from typing import Any

from . import record
from .counts import measure
from .emulation import runtime
from .goals import GOALS, judge
from .interpreter import Fault
from .table import print_table
from .toolchain import Unavailable
from .workloads import WORKLOADS

_COLUMNS = {
    "instructions_per_pixel": ("instr/px", ".2f"),
    "hmma_share": ("HMMA", ".1%"),
    "wavefronts_per_pixel": ("smem wf/px", ".2f"),
    "load_efficiency": ("ld eff", ".0%"),
    "store_efficiency": ("st eff", ".0%"),
    "launches": ("launches", "d"),
    "torch_ops": ("torch ops", "d"),
    "issue_floor_us": ("floor us", ".0f"),
    "uncalibrated_model_us": ("model us*", ".0f"),
}
_KERNEL_COLUMNS = {
    "wavefronts_over_ideal": ("wf/ideal", ".2f"),
    "registers": ("regs", "d"),
    "shared_bytes": ("smem bytes", "d"),
    "resident_blocks": ("blocks/SM", "d"),
}
_GOAL_COLUMNS = {
    "instructions_per_pixel": "instr/px",
    "uncalibrated_model_us": "model us*",
    "wavefronts_per_pixel": "smem wf/px",
    "launches_and_torch_ops": "launches + torch ops",
    "stack_bytes": "spilled bytes",
    "store_efficiency": "st eff",
    "resident_blocks_sm_86": "blocks/SM on sm_86",
}


def _print(results: dict[str, dict[str, Any]], by_kernel: bool) -> None:
    columns = _COLUMNS | _KERNEL_COLUMNS if by_kernel else _COLUMNS

    def row(name: str, figures: dict[str, Any]) -> list[str]:
        return [
            name,
            *("" if figures.get(key) is None else f"{figures[key]:{form}}" for key, (_, form) in columns.items()),
        ]

    rows = [["workload", *(title for title, _ in columns.values())]]
    for name, result in results.items():
        rows += [row(name, result), *(row(f"  {one['name']}", one) for one in result["kernels"] if by_kernel)]
    print_table(rows)
    print("\nGoals, which are ceilings, but floors in the last two columns:\n")
    _print_goals(results)
    print("\n* An uncalibrated model of pyfuse's kernels alone on an H100. It is not a measurement.")


def _print_goals(results: dict[str, dict[str, Any]]) -> None:
    def cell(verdict: dict[str, Any] | None) -> str:
        if verdict is None:
            return ""
        return (
            f"{verdict['limit']:g} met" if verdict["met"] else f"{verdict['limit']:g} MISSED ({verdict['value']:.5g})"
        )

    rows = [[name, *(cell(result["goals"].get(key)) for key in _GOAL_COLUMNS)] for name, result in results.items()]
    print_table([["workload", *_GOAL_COLUMNS.values()], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"all by default: {', '.join(WORKLOADS)}")
    parser.add_argument("--by-kernel", action="store_true", help="add a row for each kernel")
    parser.add_argument("--json", action="store_true", help="print JSON, which has each kernel and opcode too")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check", action="store_true", help="fail if a count is above benchmarks/results/instructions.json"
    )
    mode.add_argument("--record", action="store_true", help="write the counts to that file")
    mode.add_argument("--whole-grid", action="store_true", help="run every block, which takes up to 16 times as long")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    try:
        results = {name: measure(WORKLOADS[name], options.whole_grid) for name in options.workloads or WORKLOADS}
    except (Fault, Unavailable) as fault:
        parser.exit(1, f"{fault}\n")
    for name, figures in results.items():
        figures["goals"] = judge(GOALS[name], figures)
    if options.json:
        print(json.dumps(results, indent=1))
    else:
        _print(results, options.by_kernel)
    nvcc = next(iter(runtime().kernels.values())).nvcc_version
    if options.record:
        record.write(results, nvcc)
    if options.check and (rises := record.rises(results, nvcc)):
        parser.exit(1, "\n".join([*rises, "If the rise is worth its cost, run this with --record, and commit.\n"]))


if __name__ == "__main__":
    main()
