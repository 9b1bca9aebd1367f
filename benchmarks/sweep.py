"""Races every block and model at sizes, widths and thread counts other than the headline's, each in its own process.

It exits with 1 if a cell is missed or a contender disagrees.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import print_head, print_row

HELD_TO_AVX2 = {"PYFUSE_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
BLOCKS = ("HPDCB", "CMFC", "FFB", "Conv3x3")
NAMES = {"inference": ("BCMFIFuse", "TwoBranchGenerator", *BLOCKS), "training": ("BCMFIFuse", *BLOCKS, "FR")}
# Roughly how many float32 maps the hungriest rival holds at once, which tells what fits in 4 GiB.
MAPS_ALIVE = {
    ("inference", "BCMFIFuse"): 24,
    ("training", "BCMFIFuse"): 110,
    ("training", "FR"): 16,
    ("training", "HPDCB"): 16,
}


class Setting(NamedTuple):
    batch: int
    height: int
    columns: int
    width: int
    threads: int = 2
    avx2: bool = False

    def __str__(self) -> str:
        extras = ", one thread" * (self.threads == 1) + ", AVX2" * self.avx2
        return f"{self.batch} of {self.columns}x{self.height}, width {self.width}{extras}"

    def fits(self, suite: str, name: str) -> bool:
        if name == "FR" and self.batch == 1:  # it normalises over the batch
            return False
        return 4 * self.batch * self.height * self.columns * self.width * MAPS_ALIVE.get((suite, name), 12) <= 4 << 30


# Every value of each factor comes up; their whole product would take a day.
SETTINGS = [
    Setting(16, 60, 80, 24, threads=1),
    Setting(16, 60, 80, 64),
    Setting(1, 501, 333, 8, threads=1),
    Setting(1, 501, 333, 32),
    Setting(1, 501, 333, 24, avx2=True),
    Setting(1, 1024, 1280, 24),
    Setting(1, 2160, 3840, 8),
]


def race(setting: Setting, suite: str, names: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        options = ["--suite", suite, "--shape", *setting[:3], "--width", setting.width, "--threads", setting.threads]
        options += ["--rounds", 3, "--json", results, *(f"--only={name}" for name in names)]
        command = [sys.executable, "-m", "benchmarks", *map(str, options)]
        environment = os.environ | (HELD_TO_AVX2 if setting.avx2 else {})
        status = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode
        if not results.exists():
            raise SystemExit(f"{setting}: {', '.join(names)} ended with status {status}, and no results")
        return json.loads(results.read_text())


def run(setting: Setting, suite: str) -> dict[str, Any]:
    names = [name for name in NAMES[suite] if setting.fits(suite, name)]
    # A race gives no memory back, so on large pictures each has a process of its own.
    groups = [[name] for name in names] if setting.height * setting.columns > 2e6 else [names]
    found = [race(setting, suite, group) for group in groups]
    return {"machine": found[0]["machine"], suite: [row for results in found for row in results[suite]]}


def cell(row: dict[str, Any] | None) -> str:
    if row is None:
        return ""
    return (f"**{row['speedup']:.2f}**" if row["missed"] else f"{row['speedup']:.2f}") + "†" * bool(row["disagreeing"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--json", type=Path, help="write every timing here, keeping the rows that are not run")
    parser.add_argument("--suite", action="append", choices=NAMES, help="repeatable; default: both")
    parser.add_argument("--row", action="append", type=int, choices=range(len(SETTINGS)), help="repeatable")
    args = parser.parse_args()
    path, settings = args.json, [SETTINGS[row] for row in args.row] if args.row else SETTINGS
    results = json.loads(path.read_text()) if path and path.exists() else {}
    failed = False
    for suite in args.suite or NAMES:
        names = NAMES[suite]
        print_head(f"{suite}: speed-ups, bold if missed", "", *names)
        for setting in settings:
            results.setdefault(str(setting), {}).update(run(setting, suite))
            rows = {row["name"]: row for row in results[str(setting)][suite]}
            failed |= any(row["missed"] or row["disagreeing"] for row in rows.values())
            print_row(setting, *(cell(rows.get(name)) for name in names))
            if path:
                path.write_text(json.dumps(results, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
