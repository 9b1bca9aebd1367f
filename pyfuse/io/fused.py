"""Tells a fusion from what a mistake makes of one: another range than 0-1, a second division by 255, or one tone."""

from pyfuse.errors import InputError


class ImplausibleFusion(InputError):
    """The picture holds numbers, but is no fusion of its sources on 0-1."""
