"""A digest of everything that decides a result, so that a resumed run can tell fresh from stale."""

import hashlib
import json
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

from pyfuse.errors import InputError
from pyfuse.inference.options import FuseOptions
from pyfuse.io.decode import decode_picture
from pyfuse.io.write import result_mark
from pyfuse.models.checkpoint import ARCHITECTURES

_DIGITS = 32  # as EXIF's ImageUniqueID has


def job_digest(model: nn.Module, options: FuseOptions) -> bytes | None:
    """None for a caller's own module, whose weights do not tell what its code does."""
    if type(model) not in ARCHITECTURES.values():
        return None
    chosen = {field.name: getattr(options, field.name) for field in fields(options) if field.name != "max_megapixels"}
    settings = [version("pyfuse"), model.architecture, model.options, chosen]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode())
    for name, weights in model.state_dict().items():
        digest.update(name.encode())
        digest.update(weights.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.digest()


def fingerprint(job: bytes, *inputs: Path) -> str:
    """By content, since copies and restored backups change or keep a file's time at will."""
    digest = hashlib.sha256(job)
    for path in inputs:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:_DIGITS]


def is_fresh(result: Path, expected: str, max_megapixels: float) -> bool:
    """Whether `result` bears the fingerprint and is whole: a copy of it may have been cut short."""
    if result_mark(result) != expected:
        return False
    try:
        decode_picture(result, str(result), max_megapixels)
    except InputError:
        return False
    return True
