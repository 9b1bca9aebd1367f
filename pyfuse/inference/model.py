from pyfuse import models
from pyfuse.inference.render import to_luma as luma_plane  # noqa: F401
from pyfuse.models import ModelSource  # noqa: F401


def resolve_model(model, device="auto"):
    return models.resolve_model(model, None, device)
