"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.alignment.transform import size_of
