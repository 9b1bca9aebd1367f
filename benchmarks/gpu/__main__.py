"""Runs the GPU benchmarks and prints a Markdown table. Exits with 1 if a contender fails or a target is missed."""

import argparse
import gc
import json
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.devices import Device, Gpu, Rehearsal
from benchmarks.gpu.precompile import precompile
from benchmarks.gpu.race import OURS, copy_bandwidth, race
from benchmarks.gpu.table import COPY_SHARE_TARGET, ROWS
from benchmarks.report import commit, print_head, print_row
from benchmarks.workloads import Shape


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", action="append", choices=ROWS, help="one row; repeatable")
    parser.add_argument("--json", type=Path, help="write every timing here, after each row")
    parser.add_argument("--precompile", action="store_true", help="only fill torch.compile's cache, in parallel")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the interpreter; measures nothing")
    return parser.parse_args()


def print_result(result: dict[str, Any], measured: bool) -> None:
    start, times = (result["name"], result["input"]), result["times"]
    if "failures" in result:
        print_row(*start, f"FAILED: {', '.join(result['failures'])}", *[None] * 5)
        return
    share = result["share_of_copy"]
    cells = (
        f"{times[OURS]['ms']:.3f} ({times[OURS]['iqr']:.3f})",
        result["counted"] and "{issue_floor_ms:.3f}; {uncalibrated_model_ms:.3f}".format(**result["counted"]),
        f"{result['rival']}: {times[result['rival']]['ms']:.3f}",
        f"{result['speedup']:.2f}x",
        None if share is None else f"{share:.0%}",
        f"{result['target']}x{f' or {COPY_SHARE_TARGET:.0%}' * (share is not None)}{' MISSED' * result['missed']}",
    )
    print_row(*start, *(cell if measured else cell and "not measured" for cell in cells))


def without_figures(result: dict[str, Any]) -> dict[str, Any]:
    """What a rehearsal may keep: no time of it should ever be quoted."""
    return {key: value for key, value in result.items() if key in ("name", "input", "errors", "failures")}


def run(device: Device, cases: list[tuple[str, Shape]], file: Path | None) -> bool:
    rows: list[dict[str, Any]] = []
    copy_gb_s = copy_bandwidth(device)
    setup = {
        "measured": device.measures,
        "card": device.name,
        "copy_gb_s": copy_gb_s if device.measures else None,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "commit": commit(),
    }
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    title = device.name if device.measures else "REHEARSAL: nothing here is a measurement"
    columns = "pyfuse, ms (IQR)", "H100 floor; model, ms", "rival, ms", "speed-up", "of copy bandwidth", "target"
    print_head(title, "", "input", *columns)
    for name, shape in cases:
        result = {"name": name} | race(ROWS[name], shape, device, copy_gb_s)
        print_result(result, device.measures)
        rows.append(result if device.measures else without_figures(result))
        if file:
            file.write_text(json.dumps({**setup, "rows": rows}, indent=1) + "\n")
        gc.collect()  # each graph keeps its own pool of device memory
    return not any(row.get("failures") or row.get("missed") for row in rows)


def main() -> int:
    args = parse()
    kind = Rehearsal if args.rehearse else Gpu
    cases = list(product(args.only or ROWS, kind.shapes))
    if args.precompile:
        precompile(kind, cases)
        return 0
    device = kind()
    with device.session():
        return int(not run(device, cases, args.json))


if __name__ == "__main__":
    raise SystemExit(main())
