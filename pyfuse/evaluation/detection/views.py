"""The pictures that a detector is shown: each source alone, and each method's fusion."""

from collections.abc import Callable, Sequence

import numpy as np

from pyfuse.errors import InputError
from pyfuse.evaluation.methods import Method
from pyfuse.evaluation.samples import eight_bit
from pyfuse.io import Pair, read_infrared, read_visible

View = Callable[[Pair], np.ndarray]


def views_of(methods: Sequence[Method]) -> dict[str, View]:
    views: dict[str, View] = {
        "infrared": lambda pair: eight_bit(read_infrared(pair.ir)),
        "visible": lambda pair: eight_bit(read_visible(pair.vi)),
    }
    for method in methods:
        if method.name in views:
            raise InputError(f"a source is already called {method.name}; name the method, as in LABEL=FOLDER")
        views[method.name] = method.picture
    return views
