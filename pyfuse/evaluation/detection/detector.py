"""A pretrained object detector from the transformers library."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pyfuse.devices import choose_device
from pyfuse.errors import InputError, needs_extra
from pyfuse.evaluation.detection.boxes import Box

_LOWEST_SCORE = 0.001  # mAP integrates over every confidence, so nearly all boxes are kept
# A timm ResNet's weights under the names of transformers' own ResNet.
_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_RENAMES = {
    r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
    r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    **{rf"\.model\.layer{n + 1}\.": f".model.encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}


class Detector:
    """Loads a name on the Hugging Face Hub, or a folder. Code that comes with a model is never run."""

    def __init__(self, source: str, device: str = "auto") -> None:
        self.source = source
        self._device = choose_device(device)
        self._processor, model = _load(source)
        self._model = model.to(self._device).eval()
        self.classes: dict[int, str] = model.config.id2label

    @torch.inference_mode()
    def __call__(self, picture: np.ndarray) -> list[Box]:
        """Find the objects in uint8 (H, W) or (H, W, 3) pixels."""
        inputs = self._processor(images=Image.fromarray(picture).convert("RGB"), return_tensors="pt")
        (found,) = self._processor.post_process_object_detection(
            self._model(**inputs.to(self._device)), threshold=_LOWEST_SCORE, target_sizes=[picture.shape[:2]]
        )
        height, width = picture.shape[:2]
        corners = found["boxes"].cpu().numpy().clip(0, [width, height, width, height])
        return [
            Box(self.classes[label], left, top, right - left, bottom - top, score)
            for label, score, (left, top, right, bottom) in zip(
                found["labels"].tolist(), found["scores"].tolist(), corners.tolist(), strict=True
            )
        ]


def _load(source: str) -> tuple[Any, Any]:
    if (Path(source).is_absolute() or source.startswith(".")) and not Path(source).is_dir():
        raise InputError("no such folder", subject=source)
    with needs_extra("detect", "detection"):
        from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection

    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        renames = _replace_timm_resnet(config)
        model, loading = AutoModelForObjectDetection.from_pretrained(
            source,
            config=config,
            key_mapping=renames,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub, the configuration and the weights each raise types of their own
        cause = textwrap.shorten(str(error), 300)
        raise InputError(f"cannot be loaded as a transformers object detector: {cause}", subject=source) from error
    if missing := loading["missing_keys"]:  # transformers would fill them with random numbers
        raise InputError(f"the checkpoint lacks {len(missing)} weights, such as {min(missing)}", subject=source)
    return processor, model


def _replace_timm_resnet(config: Any) -> dict[str, str] | None:
    """Swaps a DETR's timm backbone for the same network in transformers, and returns how to rename the weights.

    timm needs torchvision, which must be built for the very torch that is installed, so the default does without.
    """
    from transformers import ResNetConfig

    if config.model_type != "detr" or config.dilation or config.backbone_config.model_type != "timm_backbone":
        return None
    if depths := _DEPTHS.get(config.backbone_config.backbone):
        config.backbone_config = ResNetConfig(depths=depths, out_features=["stage4"])
        return _RENAMES
    return None
