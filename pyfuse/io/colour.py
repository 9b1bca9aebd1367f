"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.io.picture import bands, brightness, is_grey, luma, to_unit, white_level
