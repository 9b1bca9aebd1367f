from pyfuse.errors import about as naming  # noqa: F401


def overlay(ir, shape, model):
    return ir
