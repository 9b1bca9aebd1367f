"""SHIM: goes once nothing uses it."""

from typing import Any, NamedTuple

from torch import nn

from pyfuse.models.checkpoint import is_untrained, origin_of


class Footprint(NamedTuple):
    reach: int
    step: int
    values: float
    rounds: Any = ()


class FusionModel(nn.Module):
    def footprint(self: Any) -> Footprint:
        spec = self.fusion_spec
        return Footprint(spec.halo, spec.stride, spec.values_per_pixel, spec.attention_rounds)

    architecture: Any = property(lambda self: origin_of(self).architecture)
    options: Any = property(lambda self: origin_of(self).options)
    trained: Any = property(lambda self: not is_untrained(self))
