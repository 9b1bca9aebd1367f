from pyfuse.inference.fuser import Fuser


def fuse_decoded(ir, vi, model):
    return Fuser(model).fuse_registered(ir, vi)
