"""Fuse from disk to disk: one pair, or a folder with decoding and encoding in the background."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from pyfuse.errors import InputError
from pyfuse.inference.fingerprint import fingerprint, is_fresh, job_digest
from pyfuse.inference.model import ModelSource, resolve_model
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.pair import fuse_sources
from pyfuse.inference.sources import Sources, read_sources
from pyfuse.io import OutputGuard, Pair, Pairing, write_image
from pyfuse.io.metadata import Metadata, is_geotiff
from pyfuse.io.ranks import Rank
from pyfuse.io.write import check_format

Outcome = tuple[Pair, InputError | OSError | None]

_QUEUE_LENGTH = 2  # results waiting to be written
_LARGE = 16_000_000  # pixels, past which a pair has the memory to itself
_PAIR_ERRORS = (InputError, OSError)  # a broken backend would fail every pair, so it ends the job


class _Task(NamedTuple):
    target: Path
    fingerprint: str | None
    sources: Sources


def fuse_file(
    ir: str | os.PathLike[str],
    vi: str | os.PathLike[str] | None,
    output: str | os.PathLike[str],
    model: ModelSource = "bcmfifuse",
    *,
    overwrite: bool = False,
    device: str = "auto",
    **options: Any,
) -> None:
    """Fuse two files, or one that holds both pictures, into `output`. `options` are the fields of `FuseOptions`.

    Without `overwrite`, only an earlier result is replaced.
    """
    chosen = FuseOptions(**options)
    OutputGuard([Path(ir), Path(vi or ir)], overwrite=overwrite).claim(Path(output))
    check_format(Path(output), chosen.depth)
    network = resolve_model(model, device)
    sources = read_sources(ir, vi, network, chosen)
    metadata = _carried(sources, chosen)
    write_image(output, fuse_sources(sources, network, chosen), metadata)


def fuse_folder(
    pairing: Pairing,
    output: str | os.PathLike[str],
    model: ModelSource = "bcmfifuse",
    *,
    overwrite: bool = False,
    device: str = "auto",
    format: str | None = None,
    resume: bool = False,
    on_kept: Callable[[Pair], object] = lambda pair: None,
    rank: Rank | None = None,
    **options: Any,
) -> Iterator[Outcome]:
    """Fuse each pair into `output`/NAME.`format`, and yield it with its error, or with None once it is on disk.

    The work happens as the iterator is consumed, and a bad pair does not stop the others. The default format is
    PNG, or TIFF for a GeoTIFF. `resume` keeps the results that the same inputs, model and options gave, and tells
    `on_kept`. Only the pairs of `share_of(pairing, rank)` are fused. `options` are the fields of `FuseOptions`.
    """
    folder, chosen = Path(output), FuseOptions(**options)
    suffix = format and check_format(folder / f"NAME.{format.lstrip('.')}", chosen.depth)
    _check_apart(pairing, {folder} | {(folder / pair.name).parent for pair in pairing.pairs})
    network = resolve_model(model, device)
    job = job_digest(network, chosen)
    folder.mkdir(parents=True, exist_ok=True)
    guard = OutputGuard(pairing.files, overwrite=overwrite)

    def prepare(pair: Pair) -> _Task | None:
        georeferenced = not chosen.strip_metadata and is_geotiff(pair.vi)
        target = folder / f"{pair.name}{suffix or ('.tif' if georeferenced else '.png')}"
        guard.claim(target)
        mark = fingerprint(job, pair.ir, pair.vi) if job else None
        if resume and mark and is_fresh(target, mark, chosen.max_megapixels):
            return None
        return _Task(target, mark, read_sources(pair.ir, pair.vi, network, chosen))

    pairs = share_of(pairing, rank or Rank())
    reads: dict[int, Future[_Task | None]] = {}
    writes: deque[tuple[Pair, Future[None]]] = deque()
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:

        def start(index: int) -> Future[None] | None:
            """Fuse a pair and hand it to the writer. Its sources are freed on return."""
            task = reads.pop(index).result() if index in reads else prepare(pairs[index])
            if task is None:
                return None
            if index + 1 < len(pairs) and prod(task.sources.vi.shape[:2]) < _LARGE:
                reads[index + 1] = reader.submit(prepare, pairs[index + 1])
            metadata = _carried(task.sources, chosen)
            fused = fuse_sources(task.sources, network, chosen)
            return writer.submit(write_image, task.target, fused, metadata, task.fingerprint)

        for index, pair in enumerate(pairs):
            try:
                write = start(index)
            except _PAIR_ERRORS as error:
                yield pair, _detached(error)
                continue
            if write is None:
                on_kept(pair)
                yield pair, None
            else:
                writes.append((pair, write))
            while writes and (len(writes) > _QUEUE_LENGTH or writes[0][1].done()):
                yield _outcome(*writes.popleft())
        for pending in writes:
            yield _outcome(*pending)


def share_of(pairing: Pairing, rank: Rank) -> list[Pair]:
    """Pairs that would share an output fall to one rank, which refuses all but the first."""
    names = set(rank.share(sorted({pair.name.casefold() for pair in pairing.pairs})))
    return [pair for pair in pairing.pairs if pair.name.casefold() in names]


def _carried(sources: Sources, options: FuseOptions) -> Metadata:
    metadata = Metadata() if options.strip_metadata else sources.metadata()
    if metadata.geotiff and metadata.turned:
        raise InputError(f"{sources.name}: turning the picture upright voids its GeoTIFF tags; use --strip-metadata")
    return metadata


def _check_apart(pairing: Pairing, output_folders: set[Path]) -> None:
    """Results among the sources would be taken for sources by the next run."""
    sources = {folder.resolve() for folder in {file.parent for file in pairing.files}}
    for folder in sorted(output_folders):
        if folder.resolve() in sources:
            raise InputError(f"{folder}: holds input pictures; choose another output folder")


def _outcome(pair: Pair, write: Future[None]) -> Outcome:
    try:
        write.result()
    except _PAIR_ERRORS as error:
        return pair, _detached(error)
    return pair, None


def _detached(error: InputError | OSError) -> InputError | OSError:
    """A caller may keep every error, and a traceback would keep its pair's pixels."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
