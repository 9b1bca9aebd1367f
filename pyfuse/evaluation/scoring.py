"""Score every method on every pair, with one pair in memory at a time."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pyfuse.alignment import PairOptions
from pyfuse.devices import choose_device, is_cuda
from pyfuse.distributed import Cluster
from pyfuse.errors import InputError, Note
from pyfuse.evaluation.comparison import Comparison, MethodScores
from pyfuse.evaluation.figures import Sample
from pyfuse.evaluation.methods import Method, Specs, Track, nothing_left, parse_methods, prefixed, to_uint8
from pyfuse.evaluation.paths import ShortPaths
from pyfuse.evaluation.report import check_folder, write_report
from pyfuse.evaluation.statistics import summarise
from pyfuse.io import OutputGuard, Pair, Pairing
from pyfuse.io.pairing import as_pairing
from pyfuse.io.raster import with_sidecars
from pyfuse.io.read import series_window
from pyfuse.metrics import LOWER_IS_BETTER, Region, Scores, evaluate, select
from pyfuse.metrics.reading import read_sources

# Ranks meet this often, so that a failure is soon known and no wait outlasts the process group's timeout.
_PAIRS_PER_ROUND = 8


def compare(
    pairing: Pairing | str | os.PathLike[str],
    methods: Specs,
    output: str | os.PathLike[str] | None = None,
    *,
    weights: Specs = (),
    options: PairOptions | None = None,
    convention: str = "standard",
    metrics: Sequence[str] | None = None,
    same_pairs: bool = True,
    pictures: int = 4,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    cluster: Cluster | None = None,
    track: Track = lambda pairs, description: pairs,
    on_problem: Callable[[Note], None] = lambda problem: None,
) -> Comparison:
    """Scores and ranks fusion methods on a data set's folder, or on the pairs that `pyfuse.io.find_pairs` found.

    Each of `methods` is a folder of fused pictures, or whatever `pyfuse.load_model` takes, such as "bcmfifuse", "mean",
    a checkpoint or "file.py:Class". "LABEL=" in front names it, as do the keys of a mapping, whose values may also be
    modules. `weights` maps a method's name to its file; one file alone goes to the only model that lacks its own.
    `options` says how to window and align the pairs, as for fusing. Where the infrared covers only a part of a picture,
    that part is scored. `convention` and `metrics` are those of `pyfuse.metrics.evaluate`.

    A pair that one method lacks is left out for all, unless `same_pairs` is false. Every unusable file is named in the
    result's `problems`, and to `on_problem` as soon as it is known. Having no pair to compare raises `InputError`.
    `track(pairs, description)` wraps the pairs, as `tqdm` does. `seed` is the bootstrap's.

    `output` is a folder for the tables and the report, which shows at most `pictures` pairs. Without `overwrite`, only
    an unedited report on the same pairs is replaced. Models run on `device`, by default a GPU if there is one, and so
    do the metrics if it is a CUDA GPU. Given a `cluster`, all its ranks must make this call, and they split the pairs.

    >>> from PIL import Image
    >>> from pyfuse.evaluation import compare
    >>> Image.new("L", (8, 8), 200).save("a_ir.png"); Image.new("L", (8, 8), 100).save("a_vi.png")
    >>> compare(".", ["Average=mean", "max"], metrics=["MSE"]).means
    {'Average': {'MSE': 2500.0}, 'max': {'MSE': 5000.0}}
    """
    if min(pictures, seed) < 0:
        raise InputError(f"pictures and seed cannot be negative, but are {pictures} and {seed}")
    names, cluster = select(convention, metrics), cluster or Cluster()
    options = options or PairOptions()
    pairing = cluster.on_every_rank(partial(as_pairing, pairing, options.thermal_alpha))
    window = cluster.on_every_rank(partial(series_window, options.window, pairing.pairs, options.load))
    options = replace(options, window=window)
    chosen = cluster.on_every_rank(lambda: choose_device(device, share=True))
    parsed = cluster.on_every_rank(lambda: parse_methods(methods, pairing.pairs, weights, device))
    if not (parsed and names):
        raise InputError("name at least one method and one metric")
    inputs = [*pairing.files, *(file for method in parsed for file in method.files)]
    if output is not None:
        sources = with_sidecars(*(file for pair in pairing.pairs for file in (pair.ir, pair.vi)))
        guard = cluster.from_leader(lambda: OutputGuard(inputs, overwrite=overwrite).made_from(sources))
        cluster.from_leader(lambda: check_folder(Path(output), guard))

    problems = [*pairing.problems, *(prefixed(m.name, note) for m in parsed for note in m.missing.values())]
    for problem in problems:
        on_problem(problem)
    required = len(parsed) if same_pairs else 1  # a pair counts if so many methods have it
    pairs = [pair for pair in pairing.pairs if sum(pair not in m.missing for m in parsed) >= required]
    job = [pair.name for pair in pairs], [method.name for method in parsed], convention, names
    if any(other != job for other in cluster.gather(lambda: job)):
        raise InputError("the ranks do not have the same pairs, methods and metrics; give every machine the same files")

    score = partial(_score_pair, parsed, options, partial(_evaluate, chosen, convention, names))
    kept: dict[Pair, _Outcome] = {}
    samples: list[Sample] = []

    def wants_sample(index: int) -> bool:
        # Samples are spread over the set, and the next pair stands in for one that fails.
        return len(samples) * len(pairs) < (index + 1) * pictures

    outcomes = _map_over_ranks(cluster, lambda index: score(pairs[index], wants_sample(index)), len(pairs))
    for index, (pair, outcome) in enumerate(zip(track(pairs, "Scoring"), outcomes, strict=True)):
        for problem in outcome.problems:
            problems.append(problem)
            on_problem(problem)
        if len(outcome.scores) >= required:
            kept[pair] = outcome._replace(sample=None)
            if outcome.sample and wants_sample(index):
                samples.append(outcome.sample)
    if not kept:
        raise nothing_left(f"no pair has a usable picture from {'every' if same_pairs else 'any'} method", problems)

    scores = [_method_scores(method, names, list(kept.values())) for method in parsed]
    summary = summarise(np.stack([x.values for x in scores]), np.isin(names, list(LOWER_IS_BETTER)), seed)
    regions = {pair.name: outcome.region for pair, outcome in kept.items() if outcome.region}
    masked, found = [pair.name for pair, outcome in kept.items() if outcome.masked], len(pairing.pairs)
    short_paths = ShortPaths(pairing, (place for method in parsed for place in method.places))
    result = Comparison(
        convention, names, list(kept), found, scores, summary, problems, regions, masked, samples, short_paths
    )
    if output is not None:
        cluster.from_leader(lambda: write_report(result, Path(output), guard))
    return result


def _map_over_ranks[T](cluster: Cluster, work: Callable[[int], T], count: int) -> Iterator[T]:
    """`map(work, range(count))` on every rank, though each does only its share of the work."""
    for indices in batched(range(count), cluster.size * _PAIRS_PER_ROUND if cluster.size > 1 else 1):
        shares = cluster.gather(partial(list[T], map(work, cluster.share(indices))))
        yield from (shares[n % cluster.size][n // cluster.size] for n in range(len(indices)))


class _Outcome(NamedTuple):
    problems: list[Note]
    scores: dict[str, Scores]  # by method, as are the seconds
    seconds: dict[str, float]
    region: Region | None = None
    masked: bool = False
    sample: Sample | None = None


def _score_pair(
    methods: list[Method], options: PairOptions, metrics: Callable[..., Scores], pair: Pair, show: bool
) -> _Outcome:
    try:
        sources = read_sources(pair.ir, pair.vi, options)
    except InputError as error:
        return _Outcome([error.note], {}, {})
    scores, seconds, shown, failed = {}, {}, {}, defaultdict(list)
    for method in (method for method in methods if pair not in method.missing):
        try:
            fused, seconds[method.name] = method.picture(pair, sources, options.max_megapixels)
            scores[method.name] = metrics([sources.ir, sources.vi, fused])
            if show:
                shown[method.name] = fused
        except InputError as error:
            failed[error.note].append(method.name)  # methods that fail alike share a line
    problems = [prefixed(", ".join(names), note) for note, names in failed.items()]
    sample = Sample(pair.name, to_uint8(sources.ir), to_uint8(sources.vi), shown) if shown else None
    return _Outcome(problems, scores, seconds, sources.overlap.region, sources.overlap.masked, sample)


def _evaluate(device: torch.device, convention: str, metrics: Sequence[str], triple: list[np.ndarray]) -> Scores:
    """The CPU stands in for a GPU that is too small, and for other kinds, which may lack float64."""
    ir, vi, fused = triple
    if is_cuda(device):
        with suppress(torch.OutOfMemoryError):
            return evaluate(ir, vi, fused, convention, metrics, device=str(device))
    return evaluate(ir, vi, fused, convention, metrics)


def _method_scores(method: Method, metrics: Sequence[str], outcomes: list[_Outcome]) -> MethodScores:
    found = [outcome.scores.get(method.name) for outcome in outcomes]
    values = np.array([[np.nan] * len(metrics) if scores is None else [*scores.values()] for scores in found])
    seconds = np.array([outcome.seconds.get(method.name, np.nan) for outcome in outcomes])
    reasons = [scores.reasons if scores else {} for scores in found]
    scored = np.array([scores is not None for scores in found])
    return MethodScores(method.name, method.origin, values, scored, seconds, reasons, method.passed_over)
