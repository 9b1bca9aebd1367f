"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.io.footage import open_footage
