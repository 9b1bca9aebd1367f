import inspect
from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch import nn
from torch.testing import assert_close

from pyfuse import fuse
from pyfuse.alignment import Alignment, plan_registration, read_registered
from pyfuse.demo import night_scene
from pyfuse.errors import InputError
from pyfuse.inference import FuseOptions, Fuser, fuse_file, fuse_folder, fuse_stream, fuse_video
from pyfuse.io import load_pair, luma
from pyfuse.io.flir import CameraRecord
from pyfuse.models import BCMFIFuse, ModelSpec, load_weights
from pyfuse.models.registry import shipped_path

RNG = np.random.default_rng(0)
IR = RNG.integers(256, size=(12, 17), dtype=np.uint8)
VI = RNG.integers(256, size=(12, 17, 3), dtype=np.uint8)


class Rule(nn.Module):
    def __init__(self, rule, channels=1):
        super().__init__()
        self.forward, self.fusion_spec = rule, ModelSpec(channels)


BLEND = Rule(lambda ir, vi: 0.37 * ir + 0.63 * vi)


def channels_first(pixels):
    return torch.from_numpy(np.atleast_3d(pixels)).movedim(-1, 0)


def test_chroma_is_restored_in_float_and_rounded_once():
    jfif = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
    ycbcr = VI @ jfif.T
    ycbcr[..., 0] = 0.37 * IR + 0.63 * ycbcr[..., 0]
    fused = fuse(IR, VI, BLEND)
    assert fused.dtype == np.uint8
    assert_allclose(fused, (ycbcr @ np.linalg.inv(jfif).T).clip(0, 255), rtol=0, atol=0.501)


def test_a_model_that_keeps_the_luma_changes_nothing():
    assert_array_equal(fuse(IR, VI, Rule(lambda ir, vi: vi)), VI)


@pytest.mark.parametrize("vi", [VI[..., 0], VI[..., :1], VI[..., [0, 0, 0]]])
def test_grey_in_gives_grey_out(vi):
    assert_allclose(fuse(IR, vi, BLEND), 0.37 * IR + 0.63 * VI[..., 0], rtol=0, atol=0.501)


def test_every_kind_of_source_agrees(tmp_path):
    Image.fromarray(IR).save(tmp_path / "ir.png")
    Image.fromarray(VI).save(tmp_path / "vi.png")
    for ir, vi in [
        (tmp_path / "ir.png", str(tmp_path / "vi.png")),
        (Image.fromarray(IR).convert("RGB"), Image.fromarray(VI)),
        (IR / 255, np.asfortranarray(VI / 255)),
        (IR[::-1].copy()[::-1], VI.astype(np.uint16) * 257),
    ]:
        assert_array_equal(fuse(ir, vi, BLEND), fuse(IR, VI, BLEND))


@pytest.mark.parametrize("wrap", [np.asarray, channels_first])
def test_inputs_are_not_modified(wrap):
    ir, vi = np.float32(IR / 255), np.float32(VI / 255)
    fuse(wrap(ir), wrap(vi), BLEND)
    assert_array_equal(ir, np.float32(IR / 255))
    assert_array_equal(vi, np.float32(VI / 255))


def test_overshoot_saturates():
    assert_array_equal(fuse(IR, IR, Rule(lambda ir, vi: 4 * ir - 1)), (4 * IR.astype(int) - 255).clip(0, 255))


def test_colour_models_get_rgb():
    reverse = Rule(lambda ir, vi: vi[:, [2, 1, 0]], channels=3)
    assert_array_equal(fuse(IR, VI, reverse), VI[..., ::-1])
    assert_array_equal(fuse(IR, VI[..., 0], reverse), VI[..., 0])


@pytest.mark.parametrize(("rule", "cause"), [(lambda ir, vi: ir / 0, "NaN"), (lambda ir, vi: ir[..., :1], "shape")])
def test_a_broken_model_is_an_error(rule, cause):
    with pytest.raises(InputError, match=cause):
        fuse(IR, VI, Rule(rule))


def test_a_module_runs_in_eval_mode_and_is_left_as_it_was():
    model = Rule(lambda ir, vi: model.dropout(model.frozen(vi)))
    model.dropout, model.frozen = nn.Dropout(), nn.BatchNorm2d(1, eps=1e-12).double().eval()
    assert_array_equal(fuse(IR, VI, model), VI)
    assert [module.training for module in model.modules()] == [True, True, False]


@pytest.mark.parametrize("ir", [IR, IR.astype(np.uint16) + 9000, IR * 0.1 - 5, np.dstack([IR] * 3)])
def test_tensors_follow_the_rules_for_arrays(ir):
    assert_close(fuse(channels_first(ir), channels_first(VI), BLEND), channels_first(fuse(ir, VI, BLEND)))


@pytest.mark.parametrize("shape", [(5, 7), (1, 5, 7), (2, 1, 5, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_float_tensors_keep_shape_type_and_precision(shape, dtype):
    ir, vi = torch.rand(2, *shape).to(dtype).requires_grad_()
    fused = fuse(ir, vi, BLEND)
    assert_close(fused, BLEND(ir.float(), vi.float()).to(dtype))
    assert not fused.requires_grad


def test_a_colour_batch_equals_its_frames():
    ir, vi = torch.rand(3, 1, 5, 7), torch.rand(3, 3, 5, 7)
    assert_close(fuse(ir, vi, BLEND), torch.stack([fuse(*frame, BLEND) for frame in zip(ir, vi, strict=True)]))


@pytest.mark.parametrize(
    ("ir", "vi", "cause"),
    [
        (IR[:5], VI, "ir and vi: 17x5 and 17x12 have different aspect ratios; align=True .* stretch=True"),
        (torch.zeros(4, 4), np.zeros((4, 4)), "both be tensors"),
        (torch.zeros(4, 4), torch.zeros(4, 5), "aspect ratios"),
        (torch.zeros(1, 1, 4, 4), torch.zeros(2, 1, 4, 4), "must agree"),
        (torch.zeros(4, 4), torch.zeros(4, 4, 3), "C of 1 or 3"),
        (torch.zeros(4, 4), torch.full((4, 4), 255.0), "float in 0-1"),
        (torch.zeros(4, 4), torch.full((4, 4), torch.nan), "NaN"),
        (channels_first(VI), channels_first(VI), "false colour"),
    ],
)
def test_unusable_input(ir, vi, cause):
    with pytest.raises(InputError, match=cause):
        fuse(ir, vi, BLEND)


INFRARED = Rule(lambda ir, vi: ir)


def test_window_black_hot_and_false_colour():
    grey = VI[..., 0]
    assert_array_equal(fuse(IR + 1000.0, grey, INFRARED, window=(1000, 1255)), IR)
    assert_allclose(fuse(IR, grey, INFRARED, window=(100, 151)), (5 * (IR - 100.0)).clip(0, 255))
    assert_array_equal(fuse(IR, grey, INFRARED, black_hot=True), 255 - IR)
    assert_allclose(fuse(VI, grey, INFRARED, false_colour=True), luma(VI.astype(float)), atol=0.501)


def test_sixteen_bits_keep_what_eight_would_round():
    raw, vi = RNG.integers(2**16, size=(2, 12, 17), dtype=np.uint16)
    fused = fuse(raw, vi, BLEND, depth=16, window=(0, 65535))
    assert fused.dtype == np.uint16
    assert_allclose(fused, 0.37 * raw + 0.63 * vi, rtol=0, atol=0.52)
    assert_allclose(fuse(IR, VI, BLEND, depth=16) / 257, fuse(IR, VI, BLEND), rtol=0, atol=0.51)


def test_the_grey_style_is_the_models_own_picture():
    assert_allclose(fuse(IR, VI, BLEND, style="grey"), 0.37 * IR + 0.63 * luma(VI.astype(float)), rtol=0, atol=0.501)


def test_the_thermal_style_shows_heat_as_hue_and_detail_as_brightness():
    heat = np.tile(np.uint8([40, 170]), (2, 1))
    picture = fuse(heat, np.uint8([[90, 90], [130, 130]]), BLEND, style="thermal").astype(int)
    assert picture.argmax(axis=2).tolist() == [[2, 0], [2, 0]]  # blue, then red
    assert (luma(picture[1].astype(float)) - luma(picture[0].astype(float)) > 10).all()


@pytest.mark.parametrize("options", [{}, {"stretch": True}])
def test_two_resolutions_of_one_view(options):
    def ramp(height, width):
        return np.tile((np.arange(width) + 0.5) / width, (height, 1))

    height = 50 if options else 48
    fused = fuse(ramp(12, 16), np.zeros((height, 64), np.uint8), INFRARED, **options)
    assert_allclose(fused[:, 8:-8], 255 * ramp(height, 64)[:, 8:-8], atol=1.5)


def test_equal_shapes_do_not_hide_different_views():
    scene = night_scene()
    height, width = scene.ir.shape
    same, narrower = scene.ir[::2, ::2], scene.ir[height // 8 : -height // 8, width // 8 : -width // 8]
    assert fuse(same, scene.vi, INFRARED).shape == scene.vi.shape
    with pytest.raises(InputError, match=r"different fields of view.*align=True"):
        fuse(narrower, scene.vi, INFRARED)
    middle = np.s_[height // 4 : -height // 4, width // 4 : -width // 4]
    aligned = fuse(narrower, scene.vi, INFRARED, align=True, style="grey")
    assert np.abs(aligned[middle] - scene.ir[middle].astype(int)).mean() < 3


@pytest.mark.parametrize("error", [12, 150])
def test_a_cameras_record_is_corrected_by_a_trusted_estimate(error):
    record = np.array([[1.0, 0, error], [0, 1, 0], [0, 0, 1]]).view(CameraRecord)
    pair = load_pair(*night_scene()[:2])._replace(placement=record)
    assert plan_registration(pair, FuseOptions()).warp.matrix[0, 2] == pytest.approx(0, abs=2)


@pytest.mark.parametrize("rows", [1, 5])
def test_flipped_and_read_only_arrays_work(rows):
    ir, vi = RNG.integers(256, size=(rows, 9), dtype=np.uint8), RNG.integers(256, size=(rows, 9, 3), dtype=np.uint8)
    want = fuse(ir, vi, BLEND)
    assert_array_equal(fuse(ir[::-1], vi[::-1], BLEND), want[::-1])
    ir.flags.writeable = vi.flags.writeable = False
    assert_array_equal(fuse(ir, vi, BLEND), want)


def test_telemetry_rows_are_cut_off():
    raw = RNG.integers(8000, 8400, (60, 80), dtype=np.uint16)
    vi = np.zeros((60, 80), np.uint8)
    assert_array_equal(fuse(np.pad(raw, ((0, 3), (0, 0))), vi, INFRARED), fuse(raw, vi, INFRARED))


@pytest.mark.parametrize("style", ["colour", "thermal"])
def test_outside_an_alignment_the_visible_picture_shows(tmp_path, style):
    vi = RNG.integers(100, size=(60, 80, 3), dtype=np.uint8)
    Alignment([[2, 0, 30], [0, 2, 10], [0, 0, 1]], (20, 20), (80, 60)).save(tmp_path / "rig.json")
    fused = fuse(np.full((20, 20), 255, np.uint8), vi, INFRARED, alignment=tmp_path / "rig.json", style=style)
    assert_array_equal(fused[:, :29], vi[:, :29])
    covered = fuse(np.full((60, 80), 255, np.uint8), vi, INFRARED, style=style)
    assert_array_equal(fused[14:46, 34:66], covered[14:46, 34:66])
    assert covered.min() > vi.max()


@pytest.mark.parametrize("options", [{"black_hot": True}, {"style": "grey"}, {"style": "thermal"}, {"stretch": True}])
def test_tensors_take_options(options):
    ir = IR[:5] if "stretch" in options else IR
    fused = fuse(channels_first(ir)[None], channels_first(VI)[None], BLEND, **options)
    assert_close(fused[0], channels_first(fuse(ir, VI, BLEND, **options)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": (5, 5)}, "the lower first"),
        ({"window": (0, np.nan)}, "two numbers"),
        ({"style": "rainbow"}, "colour, grey, thermal"),
        ({"depth": 12}, "8, 16"),
        ({"max_megapixels": 0}, "above 0"),
        ({"align": True, "stretch": True}, "only one of"),
        ({"alignment": np.eye(3)}, "an Alignment, a Warp or a path"),
    ],
)
def test_unusable_options(options, cause):
    with pytest.raises(InputError, match=cause):
        fuse(IR, VI, BLEND, **options)


def test_a_window_in_degrees_is_refused_for_counts():
    counts = IR + np.uint16(16000)
    for run in (fuse, lambda ir, vi, model, window: next(fuse_stream([(ir, vi)], model, window=window))):
        with pytest.raises(InputError, match=r"ir: the window of 20 to 40 .* run from 160"):
            run(counts, VI, INFRARED, window=(20, 40))
    with pytest.raises(InputError, match="is above the infrared's values"):
        fuse(counts, IR, INFRARED, window=(30000, 30100))


@pytest.mark.parametrize("function", [fuse, fuse_file, fuse_folder, fuse_stream, fuse_video])
def test_signatures_show_every_option_with_its_default(function):
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    assert asdict(FuseOptions()).items() <= defaults.items()


def test_attributes_with_telling_names_change_nothing():
    model = Rule(BLEND.forward)
    del model.fusion_spec
    model.channels, model.fits_float16, model.halo = 3, True, 5
    assert_array_equal(fuse(IR, VI, model), fuse(IR, VI, BLEND))


def test_features_beside_the_picture_are_left_aside():
    assert_array_equal(fuse(IR, VI, Rule(lambda ir, vi: (BLEND(ir, vi), [ir, vi]))), fuse(IR, VI, BLEND))


@pytest.mark.parametrize("style", ["colour", "grey", "thermal"])
def test_a_model_may_write_over_its_inputs(style):
    in_place = Rule(lambda ir, vi: vi.mul_(0.63).add_(ir.mul_(0.37)))
    ir, vi = np.float32(IR / 255), np.float32(VI / 255)
    fuser = Fuser(in_place, FuseOptions(style=style))
    for fused in (fuser.fuse_registered(ir, vi), fuser(load_pair(ir, vi)), fuser(load_pair(IR, VI))):
        assert_allclose(fused, fuse(IR, VI, BLEND, style=style), atol=1)
    assert_array_equal(ir, np.float32(IR / 255))


def test_a_registered_pair_gives_the_picture_of_its_sources():
    options = FuseOptions(alignment=Alignment([[1, 0, 6], [0, 1, 0], [0, 0, 1]], (17, 12), (17, 12)), black_hot=True)
    fuser = Fuser(BLEND, options)
    assert_array_equal(fuser.fuse_registered(*read_registered(IR, VI, options)[1:]), fuser(load_pair(IR, VI)))
    with pytest.raises(InputError, match="one size"):
        fuser.fuse_registered(np.float32(IR[:5] / 255), VI)


@pytest.mark.parametrize("wrap", [np.asarray, channels_first])
def test_any_function_can_be_the_warp(wrap):
    def mirror(ir, vi_shape):
        return ir.flip(-1), (torch.arange(17) < 9).expand_as(ir)

    fused = np.asarray(fuse(wrap(IR), wrap(VI[..., 0]), INFRARED, alignment=mirror)).squeeze()
    assert_array_equal(fused, np.hstack([IR[:, :7:-1], VI[:, 9:, 0]]))


def test_each_tensor_of_a_batch_gets_its_own_window_and_loses_its_telemetry():
    raw, vi = RNG.integers(8000, 8400, (60, 80)), np.zeros((120, 160), np.uint8)
    frames = np.pad([raw, 3 * raw], ((0, 0), (0, 3), (0, 0)))
    fused = fuse(torch.tensor(frames[:, None]), channels_first(vi).expand(2, 1, -1, -1), INFRARED, stretch=True)
    assert_allclose(fused[:, 0], [fuse(raw, vi, INFRARED, stretch=True)] * 2, atol=1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float16])
def test_a_contiguous_tensor_gives_a_contiguous_result_of_its_type(dtype):
    white = 1 if dtype.is_floating_point else torch.iinfo(dtype).max
    fused = fuse(channels_first(IR), (channels_first(VI).double() * white / 255).to(dtype).contiguous(), BLEND)
    assert (fused.is_contiguous(), fused.dtype) == (True, dtype)
    assert_allclose(fused.double() * 255 / white, channels_first(fuse(IR, VI, BLEND)), atol=0.7)


@pytest.mark.parametrize("dtype", [">u2", "i2", "u8", "f2", np.longdouble])
def test_unusual_sample_types(dtype):
    vi = VI / 255 if np.dtype(dtype).kind == "f" else VI * np.uint16(257)
    vi = vi.astype(dtype) if dtype not in ("i2", "u8") else vi
    assert_allclose(fuse(IR.astype(dtype), vi, BLEND, window=(0, 255)), fuse(IR, VI, BLEND), atol=1)


def test_a_subclass_without_the_statistics_hook_fuses_a_stream():
    class Plain(BCMFIFuse):
        def forward(self, ir, vi):
            return super().forward(ir, vi)

    model = Plain()
    load_weights(model, shipped_path("bcmfifuse"))
    (frame,) = fuse_stream([(IR, VI)], model)
    assert_array_equal(frame, fuse(IR, VI, model))


def test_a_model_with_a_stride_takes_any_size():
    def halved_and_back(ir, vi):
        return F.interpolate(F.max_pool2d(ir, 2), scale_factor=2) + 0 * vi

    model = Rule(halved_and_back)
    model.fusion_spec = ModelSpec(stride=2)
    ir = np.array([[1, 2, 3], [4, 5, 6], [7, 8, 9]], np.uint8)
    assert fuse(ir, ir, model).tolist() == [[5, 5, 6], [5, 5, 6], [8, 8, 9]]


def test_a_half_precision_buffer_does_not_round_the_sources():
    model = Rule(lambda ir, vi: vi)
    model.register_buffer("gain", torch.ones((), dtype=torch.bfloat16))
    ramp = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    assert_array_equal(fuse(ramp, ramp, model, depth=16), ramp)


def test_a_batch_in_which_one_frame_has_telemetry():
    frames = RNG.integers(8000, 8100, (2, 1, 514, 640)).astype(np.int32)
    frames[1, :, -2:] = 0
    ir, vi = torch.from_numpy(frames), torch.zeros(2, 1, 512, 640)
    alone = [fuse(a, b, "max", stretch=True) for a, b in zip(ir, vi, strict=True)]
    assert_close(fuse(ir, vi, "max", stretch=True), torch.stack(alone))


def test_registered_infrared_must_be_floats():
    with pytest.raises(InputError, match="not uint8"):
        Fuser("mean").fuse_registered(IR, VI)
