"""Fuse from disk to disk: one pair, or a folder with decoding and encoding in the background."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pyfuse.alignment import Alignment, Warp
from pyfuse.devices import cpu_threads
from pyfuse.distributed import Cluster
from pyfuse.errors import InputError, Note
from pyfuse.inference.fuser import FuseOptions, Fuser, has_short_kernels
from pyfuse.inference.replay import describe_layers
from pyfuse.io import OutputGuard, Pair, Pairing, write_image
from pyfuse.io.metadata import LEFT_OUT, Metadata, is_geotiff
from pyfuse.io.outputs import TIFF_SUFFIXES, check_format
from pyfuse.io.picture import MAX_MEGAPIXELS
from pyfuse.io.raster import geotiff_tags, sidecars, with_sidecars
from pyfuse.io.read import check_headers, read_by_plugin, series_window
from pyfuse.io.thermal import Window
from pyfuse.io.write import JPEG_SUFFIXES, outline_of, sidecar_of
from pyfuse.models import ModelSource
from pyfuse.models.checkpoint import PathLike
from pyfuse.models.export import model_digest
from pyfuse.torch_private import has_global_hooks

Outcome = tuple[Pair, InputError | OSError | None]

_QUEUE_LENGTH = 2  # results waiting to be written
_LARGE = 16_000_000  # pixels, past which a pair has the memory to itself
_PAIR_ERRORS = (InputError, OSError)  # a broken backend would fail every pair, so it ends the job
_NO_OUTLINE = Note("JPEG holds no transparency, so the picture is black outside its outline; the other formats keep it")
_SIDECAR = Note("The georeferencing is in a .aux.xml file beside the picture; keep the two together, or write a TIFF")


class _Task(NamedTuple):
    """What is left to do for a pair that has been read."""

    fuse: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], None]
    pixels: int
    notes: list[Note]


def fuse_file(
    ir: PathLike,
    vi: PathLike | None,
    output: PathLike,
    model: ModelSource = "bcmfifuse",
    *,
    on_note: Callable[[Note], object] = lambda note: None,
    overwrite: bool = False,
    device: str = "auto",
    weights: PathLike | None = None,
    window: Window | None = None,
    black_hot: bool = False,
    false_colour: bool = False,
    thermal_alpha: bool = False,
    visible_white: float | None = None,
    align: bool | str = False,
    alignment: Warp | PathLike | None = None,
    stretch: bool = False,
    style: str = "colour",
    depth: int = 8,
    strength: float = 1.0,
    crop: bool = False,
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> None:
    """Fuses two files, or one that holds both pictures, into `output`, with the visible one's outline and tags.

    The suffix of `output` names the format. Without `overwrite`, only an unedited result of the same sources is
    replaced, and an input never is. `on_note` is told what the file leaves out, such as the GPS position. The other
    arguments are those of `pyfuse.fuse`.

    >>> from PIL import Image
    >>> from pyfuse.inference import fuse_file
    >>> Image.new("L", (4, 3), 200).save("ir.png")
    >>> Image.new("RGB", (4, 3), (60, 50, 24)).save("vi.png")
    >>> fuse_file("ir.png", "vi.png", "fused.png", "max")
    >>> Image.open("fused.png").convert("RGB").getpixel((0, 0))
    (210, 200, 174)
    """
    options, target = FuseOptions.among(locals()), Path(output)
    check_headers(Path(ir), None if vi is None else Path(vi), max_megapixels)  # before a huge file is hashed
    sources = with_sidecars(Path(ir), Path(vi or ir))
    guard = OutputGuard(sources, overwrite=overwrite).made_from(sources)
    guard.claim(target)
    check_format(target, depth)
    task = _read(Fuser(model, options, weights=weights, device=device), ir, vi, target, guard)
    task.write(task.fuse())
    for note in task.notes:
        on_note(note)


def fuse_folder(
    pairing: Pairing,
    output: PathLike,
    model: ModelSource = "bcmfifuse",
    *,
    format: str | None = None,
    resume: bool = False,
    on_kept: Callable[[Pair], object] = lambda pair: None,
    cluster: Cluster | None = None,
    on_note: Callable[[Note], object] = lambda note: None,
    overwrite: bool = False,
    device: str = "auto",
    weights: PathLike | None = None,
    window: Window | None = None,
    black_hot: bool = False,
    false_colour: bool = False,
    thermal_alpha: bool = False,
    visible_white: float | None = None,
    align: bool | str = False,
    alignment: Warp | PathLike | None = None,
    stretch: bool = False,
    style: str = "colour",
    depth: int = 8,
    strength: float = 1.0,
    crop: bool = False,
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> Iterator[Outcome]:
    """Fuses each pair into `output`/NAME.`format`, and yields it with its error, or with None once it is on disk.

    The work happens as the iterator is consumed, and a bad pair does not stop the others. The default format is
    PNG, or TIFF for a raster. `resume` keeps the results that the same inputs, model and options gave, and tells
    `on_kept`; what a user's own model, warp or reader made is always made again. With a `cluster`, only this rank's
    share is fused. `on_note` is told each note once. The other arguments are those of `fuse_file`.

    >>> from PIL import Image
    >>> from pyfuse.inference import fuse_folder
    >>> from pyfuse.io import find_pairs
    >>> for name in ("roof_ir.png", "roof_vi.png"):
    ...     Image.new("L", (4, 3)).save(name)
    >>> [(pair.name, error) for pair, error in fuse_folder(find_pairs("."), "out", "mean")]
    [('roof', None)]
    """
    options, folder = FuseOptions.among(locals()), Path(output)
    suffix = format and check_format(folder / f"NAME.{format.lstrip('.')}", depth)
    sources = {place.resolve() for place in {file.parent for file in pairing.files}}
    for place in sorted({folder} | {(folder / pair.name).parent for pair in pairing.pairs}):
        if place.resolve() in sources:  # the next run would take the results for sources
            raise InputError("holds input pictures", subject=place, remedy="choose another output folder")
    options = replace(options, window=series_window(options.window, pairing.pairs, options.load))
    fuser = Fuser(model, options, weights=weights, device=device)
    job = _recipe(fuser)
    folder.mkdir(parents=True, exist_ok=True)
    outputs = OutputGuard(pairing.files, overwrite=overwrite)

    def prepare(pair: Pair) -> _Task | None:
        georeferenced = not strip_metadata and (is_geotiff(pair.vi) or sidecars(pair.vi))
        target = folder / f"{pair.name}{suffix or ('.tif' if georeferenced else '.png')}"
        recipe = None if read_by_plugin(pair.ir) or read_by_plugin(pair.vi) else job
        guard = outputs.made_from(with_sidecars(pair.ir, pair.vi), recipe)
        if not resume:
            guard.claim(target)
        elif guard.resume(target) and (not georeferenced or is_geotiff(target) or sidecar_of(target).exists()):
            return None
        return _read(fuser, pair.ir, pair.vi, target, guard)

    pairs = share_of(pairing, cluster or Cluster())
    threads, leave_a_core = torch.get_num_threads(), len(pairs) > 1 and has_short_kernels(fuser)
    reads: dict[int, Future[_Task | None]] = {}
    told: set[Note] = set()
    writes: deque[tuple[Pair, Future[None]]] = deque()
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:

        def start(index: int) -> Future[None] | None:
            """Fuses a pair and hands it to the writer. Its sources are freed on return."""
            task = reads.pop(index).result() if index in reads else prepare(pairs[index])
            if task is None:
                return None
            if index + 1 < len(pairs) and task.pixels < _LARGE:
                reads[index + 1] = reader.submit(prepare, pairs[index + 1])
            with cpu_threads(max(threads - 1, 1)) if leave_a_core else nullcontext():
                write = writer.submit(task.write, task.fuse())
            for note in [note for note in task.notes if note not in told]:
                told.add(note)
                on_note(note)
            return write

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


def share_of(pairing: Pairing, cluster: Cluster) -> list[Pair]:
    """Pairs that would share an output fall to one rank, which refuses all but the first."""
    names = set(cluster.share(sorted({pair.name.casefold() for pair in pairing.pairs})))
    return [pair for pair in pairing.pairs if pair.name.casefold() in names]


def _read(fuser: Fuser, ir: PathLike, vi: PathLike | None, target: Path, guard: OutputGuard) -> _Task:
    options, suffix = fuser.options, target.suffix.lower()
    pair = options.load(ir, vi)
    prepared = fuser.prepare(pair)
    metadata, alpha, notes = Metadata(), prepared.part_of(outline_of(pair.vi)), []
    if not options.strip_metadata:
        metadata = replace(pair.vi.metadata(), geotiff=geotiff_tags(pair.vi, *(prepared.region or ())[:2]))
    if metadata.is_identifying() and not options.keep_metadata:
        notes.append(LEFT_OUT)
    if alpha is not None and suffix in JPEG_SUFFIXES:
        notes.append(_NO_OUTLINE)
    if metadata.geotiff and suffix not in TIFF_SUFFIXES:
        guard.check(sidecar_of(target))
        notes.append(_SIDECAR)
    write = partial(
        write_image, target, metadata=metadata, alpha=alpha, keep_metadata=options.keep_metadata, guard=guard
    )
    return _Task(prepared, write, prod(pair.vi.pixels.shape[:2]), notes)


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


def _recipe(fuser: Fuser) -> bytes | None:
    """All but the inputs that decides a result. None if the user's code has a say, since that may change unseen."""
    layers, alignment = describe_layers(fuser.model), fuser.options.alignment
    if layers is None or has_global_hooks() or (alignment is not None and type(alignment) is not Alignment):
        return None
    settings = [version("pyfuse"), layers[0], vars(fuser.options) | {"max_megapixels": None}]
    return json.dumps(settings, sort_keys=True, default=repr).encode() + model_digest(fuser.model)
