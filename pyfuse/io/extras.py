"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.errors import needs_extra
