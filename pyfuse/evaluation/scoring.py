"""Score every method on every pair, one pair in memory at a time."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pyfuse.errors import InputError
from pyfuse.evaluation.comparison import Comparison, MethodScores
from pyfuse.evaluation.methods import Method, Specs, parse_methods
from pyfuse.evaluation.outputs import prepare_outputs, write_outputs
from pyfuse.evaluation.ranks import gathered, on_every_rank
from pyfuse.evaluation.samples import Sample
from pyfuse.evaluation.statistics import summarise
from pyfuse.io import Pair, Pairing
from pyfuse.io.ranks import Rank
from pyfuse.metrics import LOWER_IS_BETTER, Scores, evaluate, read_levels, select
from pyfuse.ops.devices import choose_device
from pyfuse.training.cluster import Cluster
from pyfuse.transfer import is_cuda

_ALONE = Cluster(torch.device("cpu"))
# Ranks meet this often, so that a failure is soon known and no wait outlasts the process group's timeout.
_PAIRS_PER_ROUND = 8


def compare(
    pairing: Pairing,
    methods: Specs,
    output: str | os.PathLike[str] | None = None,
    *,
    convention: str = "standard",
    metrics: Sequence[str] | None = None,
    same_pairs: bool = True,
    pictures: int = 4,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    cluster: Cluster = _ALONE,
    track: Callable[[list[Pair]], Iterable[Pair]] = iter,
    on_problem: Callable[[str], None] = lambda problem: None,
) -> Comparison:
    """Compare `methods`, as `parse_methods` takes them, on what `find_pairs` found; write the files into `output`.

    A pair that one method lacks is left out for all, unless `same_pairs` is false. Every unusable file is named in
    the result's `problems`, and to `on_problem` as soon as it is known. `track` wraps the pairs, as `tqdm` does.
    The report shows at most `pictures` pairs. Having no pair to compare raises InputError. Models run
    on `device`, by default a GPU if there is one, and so do the metrics if it is a CUDA GPU.

    Given a `cluster`, all its ranks must make this call. They split the pairs, and only the leader writes.
    """
    if min(pictures, seed) < 0:
        raise InputError(f"pictures and seed cannot be negative, but are {pictures} and {seed}")
    names = tuple(select(convention, metrics))
    chosen = on_every_rank(cluster, lambda: choose_device(device, share=True))
    parsed = on_every_rank(cluster, lambda: parse_methods(methods, pairing.pairs, device))
    if not parsed:
        raise InputError("name at least one method")
    inputs = [*pairing.files, *(file for method in parsed for file in method.files)]
    if output is not None:
        cluster.from_leader(lambda: prepare_outputs(Path(output), inputs, overwrite))

    scorer = _Scorer(parsed, convention, names, same_pairs, chosen, on_problem)
    for problem in pairing.problems:
        scorer.note(problem)
    for method in parsed:
        for problem in method.missing.values():
            scorer.note(f"{method.name}: {problem}")
    pairs = [pair for pair in pairing.pairs if scorer.is_enough(sum(pair not in m.missing for m in parsed))]
    job = [pair.name for pair in pairs], [method.name for method in parsed], convention, names
    if any(other != job for other in gathered(cluster, lambda: job)):
        raise InputError("the ranks do not have the same pairs, methods and metrics; give every machine the same files")
    scorer.score_all(pairs, pictures, cluster, track)

    comparison = scorer.comparison(len(pairing.pairs), seed)
    if output is not None:
        cluster.from_leader(lambda: write_outputs(comparison, Path(output), inputs, overwrite))
    return comparison


class _Scores(NamedTuple):
    values: np.ndarray  # (metrics,)
    reasons: dict[str, str]
    seconds: float


class _Outcome(NamedTuple):
    scores: dict[str, _Scores]  # by method
    problems: list[str]
    sample: Sample | None = None


class _Scorer:
    def __init__(
        self,
        methods: list[Method],
        convention: str,
        metrics: tuple[str, ...],
        same_pairs: bool,
        device: torch.device,
        on_problem: Callable[[str], None],
    ) -> None:
        self._samples: list[Sample] = []
        self._methods = methods
        self._convention = convention
        self._metrics = metrics
        self._same_pairs = same_pairs
        self._device = device
        self._on_problem = on_problem
        self._problems: list[str] = []
        self._scores: dict[Pair, dict[str, _Scores]] = {}

    def note(self, problem: str) -> None:
        self._problems.append(problem)
        self._on_problem(problem)

    def is_enough(self, methods: int) -> bool:
        """Whether a pair counts, when so many methods have it."""
        return methods >= (len(self._methods) if self._same_pairs else 1)

    def score_all(
        self, pairs: list[Pair], pictures: int, cluster: Cluster, track: Callable[[list[Pair]], Iterable[Pair]]
    ) -> None:
        """Every rank records every outcome in the pairs' order, and so ends as one process would."""

        def wants_sample(index: int) -> bool:
            # Samples are spread over the set, and the next pair stands in for one that fails.
            return len(self._samples) * len(pairs) < (index + 1) * pictures

        def score_share(indices: range) -> dict[int, _Outcome]:
            share = Rank(cluster.rank, cluster.size).share(indices)
            return {index: self._score(pairs[index], wants_sample(index)) for index in share}

        round_length = cluster.size * _PAIRS_PER_ROUND if cluster.size > 1 else 1
        outcomes: dict[int, _Outcome] = {}
        for index, pair in enumerate(track(pairs)):
            if not outcomes:
                for share in gathered(cluster, partial(score_share, range(len(pairs))[index : index + round_length])):
                    outcomes |= share
            scores, problems, sample = outcomes.pop(index)
            for problem in problems:
                self.note(problem)
            if self.is_enough(len(scores)):
                self._scores[pair] = scores
                if sample and wants_sample(index):
                    self._samples.append(sample)

    def _score(self, pair: Pair, show: bool) -> _Outcome:
        try:
            ir, vi = read_levels(pair.ir, "ir"), read_levels(pair.vi, "vi")
        except InputError as error:
            return _Outcome({}, [str(error)])
        scores, fused_pictures, failed = {}, {}, defaultdict(list)
        for method in self._methods:
            if pair in method.missing:
                continue
            try:
                fused = method.picture(pair)
                result = self._evaluate(ir, vi, fused)
            except InputError as error:
                failed[str(error)].append(method.name)  # sources of two sizes fail every method alike
                continue
            values = np.array([result[name] for name in self._metrics])
            scores[method.name] = _Scores(values, result.reasons, method.seconds.get(pair, np.nan))
            if show:
                fused_pictures[method.name] = fused
        problems = [f"{', '.join(names)}: {cause}" for cause, names in failed.items()]
        shown = show and self.is_enough(len(scores))
        return _Outcome(scores, problems, Sample(pair.name, ir, vi, fused_pictures) if shown else None)

    def _evaluate(self, ir: np.ndarray, vi: np.ndarray, fused: np.ndarray) -> Scores:
        """The CPU stands in for a GPU that is too small, and for other kinds, which may lack float64."""
        if is_cuda(self._device):
            with suppress(torch.OutOfMemoryError):
                return evaluate(ir, vi, fused, self._convention, self._metrics, device=str(self._device))
        return evaluate(ir, vi, fused, self._convention, self._metrics)

    def comparison(self, pairs_found: int, seed: int) -> Comparison:
        if not self._scores:
            cause = f" ({self._problems[-1]})" if self._problems else ""
            raise InputError(
                f"no pair has a usable picture from {'every' if self._same_pairs else 'any'} method{cause}"
            )
        methods = [self._method_scores(method) for method in self._methods]
        lower_is_better = np.array([name in LOWER_IS_BETTER for name in self._metrics])
        return Comparison(
            convention=self._convention,
            metrics=self._metrics,
            lower_is_better=lower_is_better,
            pairs=list(self._scores),
            pairs_found=pairs_found,
            methods=methods,
            summary=summarise(np.stack([method.values for method in methods]), lower_is_better, seed),
            problems=self._problems,
            samples=self._samples,
        )

    def _method_scores(self, method: Method) -> MethodScores:
        scored = np.array([method.name in scores for scores in self._scores.values()])
        seconds = np.full(len(scored), np.nan)
        values = np.full((len(scored), len(self._metrics)), np.nan)
        reasons = {}
        for index, scores in enumerate(self._scores.values()):
            if method.name in scores:
                values[index], undefined, seconds[index] = scores[method.name]
                reasons.update({(index, name): reason for name, reason in undefined.items()})
        return MethodScores(method.name, method.origin, values, scored, seconds, reasons)
