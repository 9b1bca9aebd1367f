"""Drawn sources. Only integer arithmetic is used, so every machine and NumPy version makes the same bytes."""

import numpy as np


def scene(seed=0, height=48, width=64):
    """uint8 infrared (H, W) and visible (H, W, 3): slopes, a fence, a lamp, a warm body and grain."""
    y, x = np.mgrid[:height, :width]
    grain = (x * 7919 + y * 104729 + seed * 611953) ** 2 % 8191 % 9
    body = 4 * (x - width // 4 - 3 * seed) ** 2 + (y - height // 2) ** 2 < height**2 // 10
    lamp = (x - 3 * width // 4) ** 2 + (y - height // 4 - seed) ** 2 < height**2 // 50
    fence = ((x + seed) % 11 < 3) & (y > 2 * height // 3)
    ir = 40 + 50 * y // height + 130 * body + 25 * fence + grain
    rgb = [60 + 90 * x // width + 50 * fence, 110 - 60 * y // height + 30 * fence, 140 - 80 * x // width - 35 * body]
    vi = np.dstack(rgb) + (110 * lamp + grain[::-1])[..., None]
    return ir.clip(0, 255).astype(np.uint8), vi.clip(0, 255).astype(np.uint8)


def counts(ir):
    """The same infrared as a 14-bit sensor would give it."""
    return 7000 + 9 * ir.astype(np.uint16)
