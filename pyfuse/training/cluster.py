"""The earlier home of `pyfuse.distributed.join_cluster`."""

from pyfuse.distributed import join_cluster

__all__ = ["join_cluster"]
