"""The processes of a torchrun job. Importing this module does not import torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from pyfuse.errors import InputError, PyfuseError

if TYPE_CHECKING:
    import torch

__all__ = ["Cluster", "join_cluster"]

_EXIT_TIMEOUT = timedelta(days=20)  # if a rank dies, torchrun ends the wait


@dataclass(frozen=True)
class Cluster:
    """This process's `rank` among the `size` processes of a job. The default is a job of one.

    `gather`, `from_leader`, `on_every_rank`, `mean` and `replicate` need the process group of `join_cluster`, and every
    rank must call them in the same order. In the first three, a `PyfuseError` or `OSError` on one rank is raised on
    all, so that none is left waiting.

    >>> from pyfuse.distributed import Cluster
    >>> Cluster(rank=1, size=3).share("abcdef")
    ['b', 'e']
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """The place that `RANK` and `WORLD_SIZE` give this process, for jobs that need no process group.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster.from_environment()
        Cluster(rank=0, size=1)
        """
        defaults = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        found = {name: os.environ.get(name, default) for name, default in defaults.items()}
        if all(value.isdecimal() for value in found.values()) and int(found["RANK"]) < int(found["WORLD_SIZE"]):
            return cls(int(found["RANK"]), int(found["WORLD_SIZE"]))
        settings = ", ".join(f"{name}={value}" for name, value in found.items())
        raise InputError("these must be whole numbers, with RANK below WORLD_SIZE", subject=settings)

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which alone prints and writes the job's common files.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster(rank=1, size=2).leads
        False
        """
        return self.rank == 0

    def share[T](self, items: Sequence[T]) -> list[T]:
        """Every `size`-th item, so that large and small files spread evenly. All ranks must pass the same order.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster(rank=0, size=2).share(range(5))
        [0, 2, 4]
        """
        return list(items[self.rank :: self.size])

    def gather[T](self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and gives each all the results, in rank order. They must be picklable.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster().gather(lambda: "done")
        ['done']
        """
        if self.size == 1:
            return [work()]
        import torch.distributed as dist

        own: T | Exception
        try:
            own = work()
        except (PyfuseError, OSError) as error:  # any other ends the process, which breaks the others' connections
            own = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, own)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def from_leader[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and gives every rank its result.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster().from_leader(lambda: 6 * 7)
        42
        """
        return self.gather(lambda: [work()] if self.leads else [])[0][0]

    def on_every_rank[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. Each keeps its own result, and only errors are shared.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster().on_every_rank(lambda: 6 * 7)
        42
        """
        own: list[T] = []
        self.gather(lambda: own.append(work()))
        return own[0]

    def mean(self, values: "torch.Tensor") -> "torch.Tensor":
        """The mean of every rank's `values`, which it may overwrite.

        >>> import torch
        >>> from pyfuse.distributed import Cluster
        >>> Cluster().mean(torch.ones(2))
        tensor([1., 1.])
        """
        if self.size == 1:
            return values
        import torch.distributed as dist

        dist.all_reduce(values)
        return values / self.size

    def replicate(self, module: "torch.nn.Module", find_unused: bool = False) -> "torch.nn.Module":
        """The module under DDP, with gradients that repeat bit for bit. In a job of one it is the module itself.

        >>> import torch
        >>> from pyfuse.distributed import Cluster
        >>> Cluster().replicate(torch.nn.ReLU())
        ReLU()
        """
        if self.size == 1:
            return module
        import torch.distributed as dist
        from torch import Tensor, futures, nn

        # An all-reduce adds in an order that depends on the buckets' layout, and DDP changes that after its first
        # step, so a resumed run would differ in the last bit. So each bucket is gathered whole.
        def mean_in_rank_order(size: int, bucket: dist.GradBucket) -> futures.Future[Tensor]:
            def mean(gathered: futures.Future[Any]) -> Tensor:
                gathered.wait()  # raises if a process has gone
                return sum(grads[1:], grads[0]) / size

            grads = [bucket.buffer().new_empty(bucket.buffer().shape) for _ in range(size)]
            return dist.all_gather(grads, bucket.buffer(), async_op=True).get_future().then(mean)

        replica = nn.parallel.DistributedDataParallel(module, find_unused_parameters=find_unused)
        replica.register_comm_hook(self.size, mean_in_rank_order)
        return replica

    def wait_before_exit(self) -> None:
        """Waits until all ranks get here, since torchrun kills the rest once one exits with an error status.

        It needs no process group, and does nothing unless torchrun started this process.

        >>> from pyfuse.distributed import Cluster
        >>> Cluster(rank=0, size=2).wait_before_exit() is None
        True
        """
        import torch.distributed as dist

        if self.size > 1 and dist.is_torchelastic_launched():
            store, *_ = next(dist.rendezvous("env://", timeout=_EXIT_TIMEOUT))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            keys = [f"pyfuse/{attempt}/finished/{rank}" for rank in range(self.size)]
            store.set(keys[self.rank], "")
            store.wait(keys, _EXIT_TIMEOUT)


@contextmanager
def join_cluster(device: "torch.device | str" = "cpu") -> Iterator[Cluster]:
    """Uses the caller's process group if there is one, and else makes one when torchrun started this process.

    `device` chooses the backend of a new group. The CPU's, gloo, serves any job that shares only Python objects.
    Within any group, a GPU is made the current device, which is where NCCL puts the objects that it shares.

    >>> from pyfuse.distributed import join_cluster
    >>> with join_cluster() as cluster:
    ...     cluster.size
    1
    """
    import torch
    import torch.distributed as dist

    device = torch.device(device)
    ours = dist.is_torchelastic_launched() and not dist.is_initialized()
    with ExitStack() as undo:
        if device.type != "cpu" and (ours or dist.is_initialized()):
            undo.enter_context(torch.accelerator.device_index(device.index))
        if ours:
            # DDP imports this later on, when its default arguments would keep the process group alive for ever. Gloo's
            # threads would then outlive Python, and now and then abort a run that had finished.
            import torch.distributed.nn

            dist.init_process_group(dist.get_default_backend_for_device(device))
            undo.callback(dist.destroy_process_group)
        yield Cluster(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Cluster()
