from numpy import asarray as Infrared  # noqa: F401
