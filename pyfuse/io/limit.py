"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.io.picture import MAX_MEGAPIXELS
