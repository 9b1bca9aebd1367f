"""A drawn night scene, to show fusion without any data."""

from pyfuse.demo.scene import Scene, night_scene
from pyfuse.demo.sheet import demo_picture

__all__ = ["Scene", "demo_picture", "night_scene"]
