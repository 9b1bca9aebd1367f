"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.alignment.matching import GENERATORS
