"""What a comparison found: numbers for every method and pair, and the sentences that qualify them."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from pyfuse.errors import Note
from pyfuse.evaluation.documents import crop_notes, pair_count
from pyfuse.evaluation.figures import Sample
from pyfuse.evaluation.paths import ShortPaths
from pyfuse.evaluation.statistics import Summary
from pyfuse.io import Pair
from pyfuse.metrics import Region


@dataclass(frozen=True)
class MethodScores:
    """One method's part of a `Comparison`."""

    name: str
    origin: str  # in words, such as "folder results"
    values: np.ndarray  # (pairs, metrics); NaN where undefined or not scored
    scored: np.ndarray  # (pairs,) bool
    seconds: np.ndarray  # (pairs,); NaN for a folder
    reasons: list[dict[str, str]]  # for each pair, by metric: why a scored value is NaN
    passed_over: list[Note]  # on a folder's files that belong to no pair

    @property
    def median_seconds(self) -> float:
        return float(np.median(self.seconds[self.scored])) if self.scored.any() else np.nan

    def left_out(self, metric: str) -> Counter[str]:
        """How many undefined values the mean of `metric` leaves out, for each reason."""
        return Counter(reasons[metric] for reasons in self.reasons if metric in reasons)


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. `means` and `mean_ranks` are the headline, and `notes` says what qualifies them.

    `pairs` are those compared, of `pairs_found`, and `problems` has a line for each file that could not be used.
    Each of `methods` has a `name`, and `values` of shape (pairs, metrics). `summary` has the ranks and bootstrap
    intervals, as arrays over methods and metrics. `regions` gives, by name, the part that was scored of each pair
    whose infrared does not cover the whole visible picture, and `masked` names those where that is because its
    border is marked as missing. `samples` are the pictures for the report, and `short_paths` words a path or a
    problem as the files do, without the folders that lead to the inputs.

    >>> from PIL import Image
    >>> from pyfuse.evaluation import compare
    >>> from pyfuse.io import find_pairs
    >>> Image.new("L", (8, 8), 200).save("a_ir.png"); Image.new("L", (8, 8), 100).save("a_vi.png")
    >>> result = compare(find_pairs("."), ["mean", "max"], metrics=["MSE", "CC"])
    >>> result.means["max"]["MSE"], result.mean_ranks, result.scope
    (5000.0, {'mean': 1.25, 'max': 1.75}, 'standard convention, 1 pair')
    >>> result.notes
    ['The mean CC of mean, max leaves out 1 of 1 values as undefined: an image is flat.']
    """

    convention: str
    metrics: tuple[str, ...]
    pairs: list[Pair]
    pairs_found: int
    methods: list[MethodScores]
    summary: Summary
    problems: list[Note]
    regions: dict[str, Region]
    masked: list[str]
    samples: list[Sample]
    short_paths: ShortPaths

    @property
    def same_pairs(self) -> bool:
        """Whether every method was scored on all of `pairs`, so that their means are comparable."""
        return all(method.scored.all() for method in self.methods)

    @property
    def means(self) -> dict[str, dict[str, float]]:
        """The mean scores by method, then by metric. Undefined values are left out."""
        rows = zip(self.methods, self.summary.means.tolist(), strict=True)
        return {method.name: dict(zip(self.metrics, row, strict=True)) for method, row in rows}

    @property
    def mean_ranks(self) -> dict[str, float]:
        """Each method's rank, from 1 for the best, averaged over the metrics."""
        return dict(zip((method.name for method in self.methods), self.summary.mean_ranks.tolist(), strict=True))

    @property
    def scope(self) -> str:
        """The convention and the number of pairs, which every table states."""
        warning = "" if self.same_pairs else ", NOT THE SAME for every method"
        return f"{self.convention} convention, {pair_count(len(self.pairs), self.pairs_found)}{warning}"

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting the means, as sentences."""
        lines = crop_notes(self.regions, self.masked)
        if dropped := self.pairs_found - len(self.pairs):
            lines.append(f"Left out for every method, for want of a usable picture: {dropped} of the pairs.")
        if not self.same_pairs:
            counts = ", ".join(f"{method.name} on {method.scored.sum()}" for method in self.methods)
            lines.append(f"The methods were scored on different pairs, so their means are not comparable: {counts}.")
        for metric in self.metrics:
            alike = defaultdict(list)
            for method in self.methods:
                for reason, count in method.left_out(metric).items():
                    alike[f"{count} of {method.scored.sum()}", reason].append(method.name)
            lines += [
                f"The mean {metric} of {', '.join(names)} leaves out {share} values as undefined: {reason}."
                for (share, reason), names in alike.items()
            ]
        return lines + [note for method in self.methods for note in method.passed_over]
