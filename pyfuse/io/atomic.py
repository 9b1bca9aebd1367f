"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.io.write import atomic_path
