"""The metrics on one 8-bit triple, through `pyfuse.metrics.evaluate`, beside NumPy and their own references."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import contenders, numpy_metrics
from benchmarks.contenders import Contender
from benchmarks.race import standings
from pyfuse.demo import night_scene
from pyfuse.inference import fuse
from pyfuse.metrics import evaluate

Race = Callable[[int], dict[str, Any]]


def _race(
    name: str, shape: str, ours: Contender, rival: Contender, target: float | None, rounds: int
) -> dict[str, Any]:
    with ours.setting():
        got: Any = ours.run()
    with rival.setting():
        want: Any = rival.run()
    error = max(abs(got[metric] - value) / max(1, abs(value)) for metric, value in want.items() if not np.isnan(value))
    if not error <= 1e-6 or any(np.isnan(got[metric]) != np.isnan(value) for metric, value in want.items()):
        raise SystemExit(f"{name}: pyfuse gives {got}, but {rival.name} gives {want}")
    return {"name": name, "input": shape, "target": target, "error": error, **standings([ours], [rival], rounds)}


def races(height: int = 480, width: int = 640) -> Iterator[tuple[str, Race]]:
    scene = night_scene()
    ir, vi = (np.array(Image.fromarray(x).convert("L").resize((width, height))) for x in (scene.ir, scene.vi))
    images = ir, vi, fuse(ir, vi, device="cpu")

    def entry(name: str, options: dict[str, Any], rival: Contender | None, target: float | None) -> tuple[str, Race]:
        run: Any = partial(evaluate, *images, **options)
        rival = rival or Contender("eager reference", run, contenders.reference)
        return name, partial(
            _race, name, f"{height}x{width}", Contender("pyfuse", run, contenders.native), rival, target
        )

    for convention, target in (("matlab", 15), ("standard", None)):
        rival = Contender("NumPy, one thread", partial(getattr(numpy_metrics, convention), *images))
        yield entry(f"all of {convention}", {"convention": convention}, rival, target)
    for metric in ("VIF", "Qabf", "SSIM", "MS-SSIM"):
        yield entry(metric, {"metrics": [metric]}, None, 10)
