"""The limits of the cards that the interpreter imitates."""

from dataclasses import dataclass
from math import ceil

from .listing import RESERVED_SHARED_BYTES, Kernel

SCHEDULERS = 4  # in a multiprocessor
DEFAULT_SHARED_BYTES = 48 << 10
H100_MEGAHERTZ = 1980


@dataclass(frozen=True)
class Card:
    architecture: int
    multiprocessors: int
    shared_bytes: int
    """The most that one block may have."""
    threads: int
    """The most that a multiprocessor holds at once."""
    blocks: int
    """The most that a multiprocessor holds at once."""

    def resident_blocks(self, kernel: Kernel, threads: int, shared_bytes: int) -> int:
        """How many blocks of this kernel a multiprocessor holds at once."""
        reserved = RESERVED_SHARED_BYTES if self.architecture >= 80 else 0
        warps = min(self.threads // 32, SCHEDULERS * (512 // (8 * ceil(kernel.registers / 8))))
        by_memory = (self.shared_bytes + reserved) // max(128 * ceil(shared_bytes / 128) + reserved, 1)
        return min(self.blocks, warps // ceil(threads / 32), by_memory)


H100 = Card(90, 132, 227 << 10, 2048, 32)
CARDS = {
    "sm_75": Card(75, 40, 64 << 10, 1024, 16),  # T4
    "sm_80": Card(80, 108, 163 << 10, 2048, 32),  # A100
    "sm_86": Card(86, 82, 99 << 10, 1536, 16),  # RTX 3090
    "sm_90": H100,
    "sm_120": Card(120, 170, 99 << 10, 1536, 32),  # RTX 5090
}
