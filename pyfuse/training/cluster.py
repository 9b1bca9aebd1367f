"""The earlier home of `pyfuse.distributed.join_cluster`."""

from pyfuse import distributed
from pyfuse.distributed import join_cluster

__all__ = ["join_cluster"]


class Cluster(distributed.Cluster):  # until evaluation imports pyfuse.distributed
    def __init__(self, device: object) -> None:
        super().__init__()
