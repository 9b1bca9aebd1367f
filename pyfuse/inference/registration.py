"""Replaced by `pyfuse.alignment.plan_registration`; this will go."""

# ruff: noqa: ANN
from dataclasses import replace

from pyfuse.alignment.registration import _choose_warp


def choose_alignment(ir, vi, options, recorded=None):
    if (
        ir.shape == vi.shape[:2]
        and not options.align
        and not options.alignment
        and (recorded is None or options.stretch)
    ):
        return None
    return _choose_warp(ir, vi, recorded, (0, 1), replace(options, black_hot=False))
