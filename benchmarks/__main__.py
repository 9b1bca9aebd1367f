"""Runs the benchmarks, prints Markdown tables, and exits with 1 if a target is missed or a contender disagrees."""

import argparse
import json
import logging
import sys
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import memory, metrics
from benchmarks.contenders import keep_freed_memory
from benchmarks.race import race
from benchmarks.report import commit, print_head, print_row
from benchmarks.workloads import SUITES
from pyfuse.ops.backend import instruction_set

PACKAGES = ("torch", "onnxruntime", "openvino", "pytorch-msssim")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=[*SUITES, "metrics", "memory"], help="repeatable; default: all"
    )
    parser.add_argument("--only", action="append", metavar="NAME", help="one workload, such as HPDCB; repeatable")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("N", "H", "W"), help="instead of each suite's own")
    parser.add_argument("--width", type=int, default=16, help="channels; at 16, the generator gets its own 32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, choices=range(2, 100), metavar="COUNT")
    parser.add_argument("--json", type=Path, help="write every timing here")
    return parser.parse_args()


def machine(threads: int) -> dict[str, Any]:
    return {
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "instruction_set": instruction_set(),
        "threads": threads,
        "commit": commit(),
        **{name: version(name) for name in PACKAGES},
    }


def run_suite(suite: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    print_head(suite, "", "input", "pyfuse, ms (IQR)", "fastest rival, ms", "speed-up", "target", "other times, ms")
    torch.manual_seed(0)
    rows = []
    if suite == "metrics":
        races = list(metrics.races(*(args.shape or [])[1:]))
    else:
        workloads = SUITES[suite](args.width, *([args.shape] if args.shape else []))
        races = [(w.name, partial(race, w)) for w in workloads]
    for name, run in races:
        if args.only and name not in args.only:
            continue
        row = run(args.rounds)
        if args.shape or (args.width, args.threads) != (16, 2):
            row["target"] = (1.5 if args.width <= 32 else 1.1) if suite in ("inference", "training") else None
        row["missed"] = row["speedup"] < (row["target"] or 0)
        times = dict(row["times"])
        ours, rival = times.pop(row["ours"]), times.pop(row["fastest_rival"])
        print_row(
            row["name"],
            row["input"],
            f"{ours['ms']:.2f} ({ours['iqr']:.2f})",
            f"{row['fastest_rival']}: {rival['ms']:.2f}",
            f"{row['speedup']:.2f}x",
            row["target"] and f"{row['target']}x{' MISSED' * row['missed']}",
            "; ".join(f"{name}: {time['ms']:.1f}" for name, time in times.items()),
        )
        for message in row.setdefault("disagreeing", []):
            print(message, file=sys.stderr)
        rows.append(row)
    return rows


def run_memory(threads: int) -> list[dict[str, Any]]:
    print_head("memory", "", "peak, MiB", "bytes a pixel", "at most")
    rows = memory.measure(threads)
    for row in rows:
        row["missed"] = row["at_most"] is not None and row["bytes_a_pixel"] > row["at_most"]
        limit = row["at_most"] and f"{row['at_most']}{' MISSED' * row['missed']}"
        print_row(row["name"], row["mib"], row["bytes_a_pixel"], limit)
    return rows


def main() -> int:
    args = parse()
    torch.set_num_threads(args.threads)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # the exporter's notes would break up the tables
    setup = machine(args.threads)
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    results = {
        suite: run_memory(args.threads) if suite == "memory" else run_suite(suite, args)
        for suite in args.suite or [*SUITES, "metrics", "memory"]
    }
    if args.json:
        args.json.write_text(json.dumps({"machine": setup, **results}, indent=1) + "\n")
    return int(any(row["missed"] or row.get("disagreeing") for rows in results.values() for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
