"""Moved; this re-export will go."""

# ruff: noqa: F401, ANN
from types import SimpleNamespace

from pyfuse.io.read import check_headers, load_pair


def load_bundle(ir, vi, thermal_alpha, max_megapixels, false_colour=False):
    pair = load_pair(ir, vi, thermal_alpha=thermal_alpha, max_megapixels=max_megapixels, false_colour=false_colour)
    return SimpleNamespace(ir=pair.ir, vi=pair.vi, matrix=pair.placement)
