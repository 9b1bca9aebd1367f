"""Times each launch of every workload with torch's profiler, to show where a GPU's time goes."""

import argparse
import gc
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks import contenders, workloads
from benchmarks.contenders import Contender
from benchmarks.gpu.devices import Gpu
from benchmarks.gpu.table import SHAPES, WIDTH, in_bfloat16
from benchmarks.report import commit, print_head, print_row
from pyfuse import metrics

CROPS = (8, 64, 64)  # the default recipe's batch
CALLS = 5


def cases() -> Iterator[tuple[str, Callable[[], Any]]]:
    """Networks and blocks in bfloat16 and TF32, and losses and metrics in their own types."""
    for suite, shapes in {"inference": SHAPES, "training": (SHAPES[0], CROPS), "losses": SHAPES[:1]}.items():
        for shape in shapes:
            with torch.device("cuda"):
                found = workloads.SUITES[suite](WIDTH, shape)
            for workload in found:
                name = f"{suite}: {workload.name}, {'x'.join(map(str, shape))}"
                precisions = {"bfloat16": in_bfloat16(workload), "TF32": workload}
                for precision, cast in ({"float32": workload} if suite == "losses" else precisions).items():
                    yield f"{name}, {precision}", contenders.torch_runner(cast, torch.channels_last)
    triple = torch.randint(256, (3, 1, 1, 480, 640), dtype=torch.uint8, device="cuda")
    yield "metrics: all, 1x480x640", lambda: list(metrics.evaluate(*triple).values())


def short_name(kernel: str) -> str:
    """Without namespaces and arguments."""
    return re.sub(r"\(anonymous namespace\)::|\w+::|^void ", "", kernel).partition("(")[0][:80]


def launches(run: Callable[[], Any]) -> dict[str, dict[str, float]]:
    """Each kernel's launches in one call and the microseconds that they take together, longest first."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            run()
        torch.cuda.synchronize()
    spans = defaultdict(list)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            spans[short_name(event.name)].append(event.device_time)
    longest_first = sorted(spans.items(), key=lambda item: -sum(item[1]))
    return {name: {"launches": len(us) / CALLS, "us": round(sum(us) / CALLS, 1)} for name, us in longest_first}


def measure(name: str, run: Callable[[], Any], gpu: Gpu) -> dict[str, Any]:
    replay = gpu.record(Contender(name, run)).run
    graph_ms, eager_ms = (round(statistics.median(gpu.time(call)), 4) for call in (replay, run))
    return {"name": name, "graph_ms": graph_ms, "eager_ms": eager_ms, "kernels": launches(replay)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.kernels", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--json", type=Path, help="write every timing here, after each workload")
    parser.add_argument("--once", action="store_true", help="time nothing; for `ncu --profile-from-start off`")
    args = parser.parse_args()
    gpu, rows = Gpu(), []
    torch.backends.cudnn.allow_tf32 = True
    with gpu.session(), contenders.native():
        for name, run in cases():
            if not re.search(args.only, name):
                continue
            if args.once:
                run()
                with torch.cuda.profiler.profile():
                    run()
                continue
            rows.append(row := measure(name, run, gpu))
            print_head(f"{name}: {row['graph_ms']} ms as a graph, {row['eager_ms']} eager", "kernel", "launches", "µs")
            for kernel, spent in row["kernels"].items():
                print_row(kernel, f"{spent['launches']:g}", spent["us"])
            if args.json:
                args.json.write_text(json.dumps({"card": gpu.name, "commit": commit(), "rows": rows}, indent=1) + "\n")
            gc.collect()  # each graph keeps its own pool of device memory


if __name__ == "__main__":
    main()
