"""Counts the launches, copies and host waits of everyday jobs on a pretend GPU, once they are warm."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import pyfuse
from pyfuse.evaluation import compare
from pyfuse.inference import fuse_stream
from pyfuse.io import Pair, find_pairs
from pyfuse.training.learner import Learner

from .pretend_device import KINDS, Events, pretend_gpu, take_events, totals
from .table import print_table

Done = Callable[[], None]
"""A job calls this after each round of its work. The last round counts."""

_ROUNDS = 8  # the earlier ones warm up, and capture any graph
_RANDOM = np.random.default_rng(0)
_IR, _VI = _RANDOM.integers(0, 255, (170, 180), np.uint8), _RANDOM.integers(0, 255, (170, 180, 3), np.uint8)


@contextmanager
def _data_set(pairs: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, picture in (("ir", _IR), ("vi", _VI)):
            Path(scratch, name).mkdir()
            for shift in range(pairs):
                Image.fromarray(np.roll(picture, shift, 1)).save(Path(scratch, name, f"{shift}.png"))
        yield Path(scratch)


def _fuse(done: Done) -> None:
    for _ in range(_ROUNDS):
        pyfuse.fuse(_IR, _VI)
        done()


def _video_frame(done: Done) -> None:
    for _ in fuse_stream([(_IR, _VI)] * _ROUNDS):
        done()


def _training_step(done: Done) -> None:
    """The second of three. Like all early steps it renews SOAP's bases, and only the last validates and saves."""

    def run(learner: Learner, steps: Callable[[Learner], Iterator[Any]] = Learner.run) -> Iterator[Any]:
        for values in steps(learner):
            if learner.step < learner.steps:
                done()
            yield values

    with _data_set(12) as folder, mock.patch.object(Learner, "run", run):
        settings = {"steps": 3, "validation_pairs": 2, "tensorboard": False}
        pyfuse.train(folder / "ir", folder / "vi", output=folder / "run", report=None, **settings)


def _eval_pair(done: Done) -> None:
    """The default model's picture of one pair, and all its metrics."""

    def track(pairs: list[Pair], description: str) -> Iterator[Pair]:
        for pair in pairs:
            yield pair
            done()

    with _data_set(_ROUNDS) as folder:
        compare(find_pairs(folder / "ir", folder / "vi"), ["bcmfifuse"], pictures=0, track=track)


JOBS = {"fuse": _fuse, "video frame": _video_frame, "training step": _training_step, "eval pair": _eval_pair}


def measure(job: Callable[[Done], None]) -> Events:
    """The events of the job's last round."""
    rounds: list[Events] = []
    with pretend_gpu():
        job(lambda: rounds.append(take_events()))
    return rounds[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options, results = parser.parse_args(), {}
    for name, job in JOBS.items():
        events = measure(job)
        places = {f"{kind} at {line}": count for (kind, line), count in events.most_common() if line}
        results[name] = totals(events) | {"places": places}
    if options.json:
        print(json.dumps(results, indent=1))
        return
    print_table(
        [["job", *KINDS], *([name, *(str(result[kind]) for kind in KINDS)] for name, result in results.items())]
    )
    for name, result in results.items():
        print(f"\n{name}:", *(f"{count:5} {place}" for place, count in result["places"].items()), sep="\n")


if __name__ == "__main__":
    main()
