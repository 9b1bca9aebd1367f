"""Counts what pyfuse's sm_90 kernels do in each workload, without a GPU."""

import argparse
import json
from typing import Any

from .counts import measure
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
    print("\n* An uncalibrated model of pyfuse's kernels alone on an H100. It is not a measurement.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"all by default: {', '.join(WORKLOADS)}")
    parser.add_argument("--by-kernel", action="store_true", help="add a row for each kernel")
    parser.add_argument("--json", action="store_true", help="print JSON, which has each kernel and opcode too")
    parser.add_argument("--whole-grid", action="store_true", help="run every block, which takes up to 16 times as long")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    try:
        results = {name: measure(WORKLOADS[name], options.whole_grid) for name in options.workloads or WORKLOADS}
    except (Fault, Unavailable) as fault:
        parser.exit(1, f"{fault}\n")
    if options.json:
        print(json.dumps(results, indent=1))
    else:
        _print(results, options.by_kernel)


if __name__ == "__main__":
    main()
