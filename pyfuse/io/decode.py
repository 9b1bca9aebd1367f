"""Moved; this re-export will go."""

# ruff: noqa: F401
from pyfuse.io.picture import Picture as Decoded
from pyfuse.io.read import load as decode_picture
