"""Every name, keyword and flag that a released manual has shown. These lists only grow."""

import inspect
import tomllib
from pkgutil import resolve_name

import numpy as np
import pytest
import typer

import pyfuse
from pyfuse.cli import app
from pyfuse.errors import InputError
from tests.compatibility.scenes import scene

READING = "window black_hot false_colour thermal_alpha align alignment stretch max_megapixels"
FUSING = f"{READING} style depth strip_metadata device"
SETTINGS = """preset architecture options init weights discriminator discriminator_steps resize crop stride zoom augment
    steps epochs batch accumulate optimiser learning_rate schedule clip precision seed validation_pairs validate_every
    device cache_mb workers log_every save_every tensorboard"""

# Before the star are the leading parameters in their order, and after it keywords in any order.
SIGNATURES = {
    "pyfuse:fuse": f"ir vi model * {FUSING}",
    "pyfuse:load_model": "_",
    "pyfuse:train": f"data vi * output config {SETTINGS}",
    "pyfuse:use_backend": "name",
    "pyfuse.evaluation:compare": "_ methods output * same_pairs cluster",
    "pyfuse.evaluation.detection:Experiment": "_ labels detector methods",
    "pyfuse.evaluation.detection:Experiment.run": "self _",
    "pyfuse.evaluation.detection:Settings": "",
    "pyfuse.inference:export_model": "model output",
    "pyfuse.inference:fuse_file": f"ir vi output model * overwrite {FUSING}",
    "pyfuse.inference:fuse_folder": f"pairing output model * resume overwrite {FUSING}",
    "pyfuse.inference:fuse_stream": f"pairs model * {FUSING}",
    "pyfuse.inference:fuse_video": f"ir vi output model * mute fps ir_offset overwrite {FUSING}",
    "pyfuse.inference.alignment:Alignment.load": "_",
    "pyfuse.inference.alignment:Alignment.save": "self _",
    "pyfuse.inference.alignment:Alignment.warp": "self _ _",
    "pyfuse.inference.alignment:alignment_from_points": "_ ir_size vi_size * kind",
    "pyfuse.inference.alignment:estimate_alignment": "_ * kind",
    "pyfuse.io:find_pairs": "_ _ * split",
    "pyfuse.io:find_pairs_and_bundles": "_",
    "pyfuse.io:read_infrared": "_",
    "pyfuse.io:read_visible": "_",
    "pyfuse.losses:adversarial_loss": "_ _",
    "pyfuse.losses:content_loss": "fused ir vi * xi",
    "pyfuse.losses:detail_loss": "fused ir vi signed",
    "pyfuse.losses:discriminator_loss": "_ _",
    "pyfuse.losses:intensity_loss": "fused ir vi saliencies",
    "pyfuse.losses:ms_ssim": "x y data_range",
    "pyfuse.losses:reconstruction_loss": "rebuilt_ir rebuilt_vi ir vi",
    "pyfuse.losses:saliency": "image",
    "pyfuse.losses:ssim": "x y data_range",
    "pyfuse.losses:ssim_loss": "fused ir vi",
    "pyfuse.losses:traditional_loss": "fused ir vi",
    "pyfuse.losses:triplet_loss": "stages margin",
    "pyfuse.metrics:evaluate": "ir vi fused * convention metrics device",
    "pyfuse.models:BCMFIFuse": "width depth hpdcb cmfc ffb shrink",
    "pyfuse.models:BCMFIFuse.trace": "self ir vi",
    "pyfuse.models:Discriminator": "width channels",
    "pyfuse.models:TwoBranchGenerator": "width channels two_branches interaction",
    "pyfuse.models:save_model": "model path",
    "pyfuse.nn:CMFC": "channels",
    "pyfuse.nn:Conv3x3": "in_channels out_channels slope",
    "pyfuse.nn:Conv3x3.forward": "self x skip",
    "pyfuse.nn:ConvNorm": "in_channels out_channels relu",
    "pyfuse.nn:ConvNorm.forward": "self x skip",
    "pyfuse.nn:FFB": "channels",
    "pyfuse.nn:FR": "channels",
    "pyfuse.nn:HPDCB": "in_channels out_channels",
    "pyfuse.training.cluster:join_cluster": "_",
}
CLASSES = {
    "pyfuse.errors": "InputError BackendError",
    "pyfuse.losses": """SSIM MSSSIM IntensityLoss DetailLoss SSIMLoss TripletLoss ReconstructionLoss TraditionalLoss
        ContentLoss AdversarialLoss DiscriminatorLoss""",
    "pyfuse.models": "FusionModel",
}
METRICS = """EN SF SD AG EI CE MSE RMSE PSNR MI CC SCD VIF Qabf Nabf SSIM MS-SSIM FMI_pixel FMI_dct FMI_wavelet
    Qcb Qcv"""
FLAGS = {
    "fuse": """-o --output -m --model --window --black-hot --false-colour --thermal-alpha --align --alignment --stretch
        --style --depth --strip-metadata --max-megapixels --split --format --resume --fps --ir-offset --mute
        --overwrite --device""",
    "align": "-o --output --kind --points --preview --false-colour --thermal-alpha --max-megapixels --overwrite",
    "train": """-o --output --preset --config --init --steps --epochs --batch --accumulate --crop --resize --lr
        --learning-rate --schedule --precision --seed --device --set""",
    "eval": """-m --method -o --output --convention --metrics --split --different-pairs --intervals --pictures --seed
        --overwrite --device""",
    "detect": """-l --labels -m --method -o --output --detector -p --predictions --classes --detector-classes --map
        --confidence --resamples --seed --no-draw --split --overwrite --device""",
    "export": "-o --output -m --model --overwrite",
    "demo": "-o --output -m --model --overwrite",
    "models": "",
    "doctor": "",
}
PRESETS = """default lite plain bcmfifuse-paper bcmfifuse-m1 bcmfifuse-m2 bcmfifuse-m3 bcmfifuse-m4 bcmfifuse-m5
    bcmfifuse-m6 bcmfifuse-m7 gan-paper gan-luma gan-warm-up gan-none gan-module1 gan-module2 gan-module3"""
EVERY_SETTING = """
    steps = 6000
    resize = 256
    crop = 136
    stride = 14
    zoom = 0.1
    batch = 2
    accumulate = 2
    optimiser = "soap"
    learning_rate = 1e-3
    schedule = "constant"
    clip = 0
    precision = "bfloat16"
    seed = 1
    validation_pairs = 4
    validate_every = 100
    device = "cpu"
    cache_mb = 64
    workers = 1
    log_every = 5
    save_every = 50
    tensorboard = false
    augment = {flip=1, swap=1, exposure=1, heat=1, smoke=1, glare=1, twin=0.5, negative=0.5}
"""
IMAGE_TERMS = "intensity detail signed_detail ssim traditional content tone contrast identity vif"


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_its_documented_arguments(name):
    signature = inspect.signature(resolve_name(name))
    leading, _, keywords = (part.split() for part in SIGNATURES[name].partition("*"))
    signature.bind_partial(*leading, **dict.fromkeys(keywords))
    for documented, actual in zip(leading, signature.parameters, strict=False):
        assert documented in ("_", actual)  # the manual does not name those marked "_"


@pytest.mark.parametrize("module", CLASSES)
def test_the_classes_exist(module):
    for name in CLASSES[module].split():
        assert inspect.isclass(resolve_name(f"{module}:{name}"))


def test_each_metric_has_its_name_and_its_function():
    ir, vi = (side.reshape(164, 164, -1)[..., 0] for side in scene(0, 164, 164))
    fused = np.maximum(ir, vi)
    scores = pyfuse.metrics.evaluate(ir, vi, fused)
    assert (list(scores), scores.convention, scores.reasons) == (METRICS.split(), "standard", {})
    for name, score in scores.items():
        images = [fused] if name in ("EN", "SF", "SD", "AG", "EI") else [ir, vi, fused]
        assert getattr(pyfuse.metrics, name.lower().replace("-", "_"))(*images) == pytest.approx(score)
    for convention, count in {"matlab": 17, "cddfuse": 12, "vifb": 13}.items():
        assert len(pyfuse.metrics.evaluate(ir, vi, fused, convention=convention)) == count


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_documented_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert set(FLAGS[command].split()) <= flags


def accepts(tmp_path, **settings):
    """Settings are checked before the data is looked for, so good ones get as far as the missing folder."""
    with pytest.raises(InputError) as refusal:
        pyfuse.train(tmp_path / "absent", output=tmp_path / "run", **settings)
    return "absent" in str(refusal.value)


def test_the_presets_exist(tmp_path):
    assert [preset for preset in PRESETS.split() if not accepts(tmp_path, preset=preset)] == []
    assert not accepts(tmp_path, preset="no-such-preset")


@pytest.mark.parametrize(
    ("architecture", "terms"), [("bcmfifuse", "triplet reconstruction peaks"), ("two-branch-gan", "adversarial")]
)
def test_every_setting_term_and_augmentation_is_known(architecture, terms, tmp_path):
    model = {"architecture": architecture, "weights": dict.fromkeys(f"{IMAGE_TERMS} {terms}".split(), 1)}
    (tmp_path / "settings.toml").write_text(EVERY_SETTING)
    assert accepts(tmp_path, config=tmp_path / "settings.toml", **model)
    assert accepts(tmp_path, **tomllib.loads(EVERY_SETTING), **model)
