from pyfuse.demo import night_scene

__all__ = ["night_scene"]
