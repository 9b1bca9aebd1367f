"""Pictures and video on a GPU: the CPU's result within a level, by few copies, one wait and a graph."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

from benchmarks.instructions.float16 import errors, read_crop
from pyfuse import fuse, load_model, use_backend
from pyfuse.alignment import Alignment
from pyfuse.demo import night_scene
from pyfuse.errors import InputError
from pyfuse.inference import Fuser, fuse_stream, fuse_video, fuser, replay, sources
from pyfuse.io import Picture
from pyfuse.models import BCMFIFuse, save_model, shipped_models
from pyfuse.models.registry import SHIPPED_FOR_FLOAT16
from tests.ops.targets import skipping_if_unavailable, tf32

IR, VI = (np.ascontiguousarray(picture[::8, ::8]) for picture in night_scene()[:2])
HEIGHT, WIDTH = IR.shape
SMALL = IR[::2, ::2].copy()
RIG = Alignment([[1.7, 0.1, 3], [-0.1, 1.7, 6], [0, 0, 1]], SMALL.shape[::-1], (WIDTH, HEIGHT))
SUMMARY_BYTES = 4 * (2 + 3 * 15 * 16)  # for `check_output`: the extremes, and a grid of the sources and the result
WARM = 4  # passes, of which the last is a replay


@pytest.fixture(autouse=True)
def no_graphs_yet(monkeypatch):
    monkeypatch.setattr(replay, "_replays", weakref.WeakKeyDictionary())


@pytest.fixture
def replays(monkeypatch):
    """A weak reference to the graph of each replay."""
    seen, original = [], replay._Graph.replay
    monkeypatch.setattr(replay._Graph, "replay", lambda self, *x: seen.append(weakref.ref(self)) or original(self, *x))
    return seen


@pytest.fixture
def own_model(cuda_device):
    return load_model("bcmfifuse-lite").to(cuda_device)


def gap(first, second):
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    return abs(first.astype(float) - second).max() / (257 if first.dtype == np.uint16 else 1)


def moving(count, ir=IR):
    return [(np.roll(ir, shift, 1), np.roll(VI, shift, 1)) for shift in range(count)]


@pytest.mark.parametrize("name", shipped_models())
def test_each_pair_is_fused_as_on_the_cpu(cuda_device, replays, name):
    pairs = moving(WARM + 1)
    kept = [fuse(*pair, name, str(cuda_device)) for pair in pairs]
    assert max(gap(got, fuse(*pair, name, "cpu")) for got, pair in zip(kept, pairs, strict=True)) <= 1
    assert len(replays) == 2


@pytest.mark.parametrize(
    ("ir", "vi", "options"),
    [
        (SMALL, VI, {"alignment": RIG}),
        (SMALL, VI, {"alignment": RIG, "style": "thermal"}),
        (SMALL, VI, {"stretch": True, "style": "grey", "black_hot": True}),
        (IR.astype(np.uint16) * 9 + 7000, VI[..., 0], {}),
        (IR[::-1], VI / 255, {"depth": 16}),
        (IR[:1, :1], VI[:1, :1], {}),
    ],
)
def test_options_and_kinds_of_source(cuda_device, ir, vi, options):
    assert gap(fuse(ir, vi, device=str(cuda_device), **options), fuse(ir, vi, device="cpu", **options)) <= 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_tensors_stay_on_the_card_and_results_are_not_overwritten(cuda_device, replays, dtype):
    batches = (torch.randint(256, (WARM + 1, 2, 2, 1, 20, 24)) / (1 if dtype == torch.uint8 else 255)).to(dtype)
    kept = [fuse(*pair.to(cuda_device), "bcmfifuse-lite") for pair in batches]
    for got, pair in zip(kept, batches, strict=True):
        assert got.device == cuda_device
        assert gap(got.cpu().numpy(), fuse(*pair, "bcmfifuse-lite").numpy()) <= (1 if dtype == torch.uint8 else 1 / 255)
    assert replays


@pytest.mark.parametrize(
    "files",
    [
        ("train/ir/msrs_00015N.jpg", "train/vi/msrs_00015N.jpg"),
        ("cameras/flir_e5_close.jpg",),
    ],
)
def test_real_files(cuda_device, data, files):
    paths = [data / file for file in files]
    assert gap(fuse(*paths, device=str(cuda_device)), fuse(*paths, device="cpu")) <= 1


@pytest.mark.parametrize(
    ("ir", "options"), [(IR, {}), (SMALL, {"alignment": RIG}), (IR * np.uint16(9), {"style": "thermal"})]
)
@pytest.mark.parametrize("job", ["pictures", "stream"])
def test_a_warm_pair_moves_only_bytes_and_waits_once(pretend, monkeypatch, job, ir, options):
    moved, transfer = [], pretend._transfer
    monkeypatch.setattr(pretend, "_transfer", lambda to, x, *rest: moved.append(x.nbytes) or transfer(to, x, *rest))
    pairs = moving(WARM, ir)
    for _ in fuse_stream(pairs, **options) if job == "stream" else (fuse(*pair, **options) for pair in pairs):
        counts, total, moved[:] = pretend.totals(pretend.take_events()), sum(moved), []
    assert [counts[kind] for kind in ("blocking uploads", "async copies", "host waits")] == [0, 4, 1]
    assert counts["graph replays"] == 1
    assert total == ir.nbytes + 2 * VI.nbytes + SUMMARY_BYTES


@pytest.mark.parametrize(
    ("ir", "options", "share"),
    [
        (IR, {"black_hot": True, "style": "thermal"}, 0),
        (SMALL, {"alignment": RIG, "style": "grey"}, 0),
        (SMALL, {"stretch": True}, 0),
        (IR.astype(np.int16) + 900, {"window": (900, 1100)}, 0.25),
        (IR.astype(np.int16) + 900, {}, 1),
    ],
)
def test_tensors_with_options_send_the_host_at_most_a_sample_of_the_infrared(pretend, monkeypatch, ir, options, share):
    pair = [torch.from_numpy(np.atleast_3d(picture)).movedim(-1, 0).to(pretend.DEVICE) for picture in (ir, VI)]
    fuse(*pair, **options)  # loads the model and the palette
    moved, transfer = [], pretend._transfer
    monkeypatch.setattr(pretend, "_transfer", lambda to, x, *rest: moved.append(x.nbytes) or transfer(to, x, *rest))
    fused = fuse(*pair, **options)
    assert moved.pop() == SUMMARY_BYTES
    assert sum(moved) <= share * ir.nbytes
    assert fused.device == pretend.DEVICE
    assert gap(fused.cpu().movedim(0, -1).squeeze().numpy(), fuse(ir, VI, device="cpu", **options)) <= 1


@pytest.mark.parametrize(("job", "walks"), [("shipped", 1), ("stream", 1), ("module", WARM)])
def test_only_a_model_that_may_have_changed_is_walked_again(own_model, cuda_device, replays, monkeypatch, job, walks):
    calls, describe = [], replay.describe_layers
    monkeypatch.setattr(replay, "describe_layers", lambda model: calls.append(None) or describe(model))
    model = "bcmfifuse-lite" if job == "shipped" else own_model
    pairs = moving(WARM)
    list(fuse_stream(pairs, model) if job == "stream" else (fuse(*pair, model, str(cuda_device)) for pair in pairs))
    assert (len(calls), len(replays)) == (walks, 1)


@pytest.mark.parametrize("options", [{"style": "grey"}, {"depth": 16}, {"alignment": RIG}])
def test_a_graph_serves_only_the_options_that_it_was_made_for(own_model, replays, options):
    for _ in range(WARM):
        fuse(IR, VI, own_model)
    assert gap(fuse(IR, VI, own_model, **options), fuse(IR, VI, "bcmfifuse-lite", "cpu", **options)) <= 1
    assert len(replays) == 1


def test_a_model_without_parameters_runs_on_the_chosen_device(cuda_device, replays):
    runner = Fuser("max", device=str(cuda_device))
    *_, fused = (runner(runner.options.load(IR, VI)) for _ in range(WARM))
    assert gap(fused, fuse(IR, VI, "max", "cpu")) <= 1
    assert replays


def test_float16_is_for_eight_bit_results_of_known_weights(cuda_device, tmp_path):
    def type_of_maps(model="bcmfifuse", **options):
        seen = set()

        def note(module, inputs, output):
            seen.add(output.dtype) if isinstance(module, BCMFIFuse) else None

        with torch.nn.modules.module.register_module_forward_hook(note):
            fuse(SMALL, SMALL, model, str(cuda_device), **options)
        return seen.pop()

    save_model(load_model(), tmp_path / "own.safetensors")
    assert type_of_maps() == torch.float16
    assert type_of_maps(depth=16) == torch.float32
    assert type_of_maps(tmp_path / "own.safetensors") == type_of_maps(load_model().to(cuda_device)) == torch.float32
    with tf32(False):
        assert type_of_maps() == torch.float32
    assert type_of_maps("bcmfifuse-lite") == torch.float32


@pytest.mark.parametrize("name", SHIPPED_FOR_FLOAT16)
def test_float16_stays_within_a_level_on_the_machine_code(data, name):
    crop = read_crop(data / "train/ir/msrs_01542D.jpg", data / "train/vi/msrs_01542D.jpg", 48)
    with skipping_if_unavailable():
        assert 0.01 < errors(name, "float16", [crop]).max() < 1


def test_weights_past_the_range_of_float16_give_the_right_picture(cuda_device):
    model = load_model()
    with torch.no_grad():
        for tensor in (model.decoder[-1].weight, model.decoder[-1].bias):
            tensor *= 2**20
        model.head.weight /= 2**20
    assert gap(fuse(SMALL, SMALL, model.to(cuda_device)), fuse(SMALL, SMALL, device="cpu")) <= 1


def brighten(model):
    model.head.bias.data.add_(0.1)


def replace_weights(model):
    model.head.bias = torch.nn.Parameter(model.head.bias.detach() + 0.1)


def replace_layer(model):
    model.decoder[-1] = type(model.head)(model.width, model.width).to(model.head.bias.device)


def change_slope(model):
    model.decoder[-1].slope = 0.9


def hook(model):
    model.head.register_forward_hook(lambda module, inputs, output: output + 0.1)


def override(model):
    model.head.forward = lambda x, original=model.head.forward: original(x) + 0.1


def pruned(model):
    prune.l1_unstructured(model.head, "weight", 0.9)


@pytest.mark.parametrize("change", [brighten, replace_weights, replace_layer, change_slope, hook, override, pruned])
def test_a_change_to_the_model_shows_at_once(own_model, replays, monkeypatch, change):
    *_, before = (fuse(IR, VI, own_model) for _ in range(WARM))
    assert replays
    change(own_model)
    after = fuse(IR, VI, own_model)
    monkeypatch.setenv(replay.GRAPHS_VARIABLE, "0")
    assert gap(after, fuse(IR, VI, own_model)) == 0
    assert gap(after, before) > 3


def test_hooks_run_on_every_frame(own_model):
    calls = []
    own_model.head.register_forward_hook(lambda *_: calls.append(None))
    assert len(list(fuse_stream(moving(WARM + 1), own_model))) == len(calls)


def test_the_variable_turns_graphs_off(own_model, replays, monkeypatch):
    monkeypatch.setenv(replay.GRAPHS_VARIABLE, "0")
    list(fuse_stream(moving(WARM), own_model))
    assert not replays


def test_a_graph_captured_under_autocast_outlives_it_and_serves_nothing_else(own_model, cuda_device, replays):
    def under_autocast():
        with torch.autocast(cuda_device.type, torch.bfloat16):
            return fuse(SMALL, SMALL, own_model)

    with use_backend("reference"):  # whose convolutions are the ones that would cache their weights
        first, *_, last = (under_autocast() for _ in range(WARM))
        assert gap(first, last) == 0
        fuse(SMALL, SMALL, own_model)
    assert len(replays) == 1


def test_a_graph_captured_in_inference_mode_stays_there(own_model):
    with torch.inference_mode():
        *_, inside = (fuse(IR, VI, own_model) for _ in range(WARM))
    assert gap(fuse(IR, VI, own_model), inside) == 0


def test_a_model_holds_one_graph_and_only_while_it_lives(cuda_device, replays):
    model = load_model("bcmfifuse-lite").to(cuda_device)
    for picture in [SMALL] * WARM + [IR] * 2 * WARM:
        fuse(picture, picture, model)
    assert [graph() is not None for graph in replays] == [False, True, True]
    del model
    gc.collect()
    assert replays[-1]() is None


def test_sizes_in_short_runs_are_not_captured_again_and_again(own_model, monkeypatch):
    captures, capture = [], replay._capture
    monkeypatch.setattr(replay, "_capture", lambda *arguments: captures.append(None) or capture(*arguments))
    for side in (8, 9, 10, 11):
        for _ in range(WARM):
            fuse(IR[:side], VI[:side], own_model)
    assert len(captures) == 1


def test_threads_share_a_graph(own_model, replays):
    pairs = moving(12)
    with ThreadPoolExecutor(4) as threads:
        pictures = list(threads.map(lambda pair: fuse(*pair, own_model), pairs))
    assert max(gap(got, fuse(*pair, "bcmfifuse-lite", "cpu")) for got, pair in zip(pictures, pairs, strict=True)) <= 1
    assert len(replays) == len(pairs) - WARM + 1


def test_a_replay_that_gives_nan_is_an_error(own_model):
    for _ in range(WARM):
        fuse(IR, VI, own_model)
    own_model.head.bias.data.fill_(torch.nan)
    with pytest.raises(InputError, match="NaN"):
        fuse(IR, VI, own_model)


def test_a_capture_that_runs_out_of_memory_leaves_the_pass_eager(own_model, replays, monkeypatch):
    def picture(*arguments, original=BCMFIFuse._decode):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return original(*arguments)

    monkeypatch.setattr(BCMFIFuse, "_decode", picture)
    first, *others = (fuse(IR, VI, own_model) for _ in range(WARM))
    assert max(gap(first, other) for other in others) == 0
    assert not replays


def test_a_capture_that_is_broken_warns_and_leaves_the_pass_eager(own_model, replays, monkeypatch):
    def picture(*arguments, original=BCMFIFuse._decode):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("another thread waited")
        return original(*arguments)

    monkeypatch.setattr(BCMFIFuse, "_decode", picture)
    with pytest.warns(UserWarning, match="another thread waited.*PYFUSE_CUDA_GRAPHS"):
        first, *others = (fuse(IR, VI, own_model) for _ in range(WARM))
    assert max(gap(first, other) for other in others) == 0
    assert not replays


def test_a_card_with_no_room_for_the_pictures_is_named(cuda_device, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(sources, "upload", full)
    with pytest.raises(InputError, match="ir and vi: the pictures do not fit in the GPU's memory"):
        fuse(IR, VI, device=str(cuda_device))


@pytest.mark.parametrize("on_host", [False, True])
def test_a_pair_too_large_for_memory_is_tiled_without_a_graph(cuda_device, replays, monkeypatch, on_host):
    ir, vi = np.tile(IR[:8], 10), np.tile(VI[:8], (1, 10, 1))
    whole = fuse(ir, vi, "two-branch-gan", "cpu")
    monkeypatch.setenv("PYFUSE_MEMORY_MB", "1")
    if on_host:
        monkeypatch.setattr(fuser, "_MAX_GPU_PIXELS", 0)
    assert max(gap(fuse(ir, vi, "two-branch-gan", str(cuda_device)), whole) for _ in range(WARM)) <= 1
    assert not replays


@pytest.mark.parametrize("name", shipped_models())
def test_a_stream_keeps_its_statistics_through_replays_cuts_and_new_sizes(cuda_device, replays, name):
    hot = np.where(np.arange(WIDTH) < 20, 255, IR).astype(np.uint8)
    pairs = [(IR, VI)] * 2 + [(hot, VI)] * 3 + [(255 - IR[::-1], VI[::-1]), (SMALL, SMALL), (IR, VI)]
    on_card, on_cpu = (list(fuse_stream(pairs, name, device)) for device in (str(cuda_device), "cpu"))
    assert max(map(gap, on_card, on_cpu)) <= 1
    assert len(replays) == 4
    assert len({graph() for graph in replays}) == 1


def test_a_video_is_fused_as_on_the_cpu_with_one_wait_a_frame(pretend, tmp_path, monkeypatch):
    clips = pytest.importorskip("tests.inference.video.clips")
    frames, written = moving(8, SMALL), []

    def keep(write, fused, visible):
        written.append(fused.result().y)
        write(fused.result(), visible.time, visible.duration)

    ir, vi = (clips.write_clip(tmp_path / f"{i}.mkv", [pair[i] for pair in frames], pix_fmt="yuv444p") for i in (0, 1))
    monkeypatch.setattr("pyfuse.inference.video._write_when_done", keep)
    for device in ("cpu", "auto"):
        fuse(SMALL, SMALL, device=device)  # loads the model
        pretend.take_events()
        fuse_video(ir, vi, tmp_path / "fused.mp4", device=device, alignment=RIG)
    counts = pretend.totals(pretend.take_events())
    assert max(map(gap, written[:8], written[8:])) <= 1
    assert (counts["blocking uploads"], counts["graph replays"]) == (0, 5)
    assert counts["host waits"] == 8 + 1  # the capture waits too


def test_a_small_hot_target_in_a_large_raw_tensor_widens_the_window(cuda_device):
    raw = torch.randint(8000, 8100, (768, 1024), dtype=torch.int32)
    raw[101:104, 101:104] = 9000
    dark = torch.zeros(raw.shape, dtype=torch.uint8)
    fused = fuse(raw.to(cuda_device), dark.to(cuda_device), "max")
    assert gap(fused.cpu().numpy(), fuse(raw, dark, "max").numpy()) <= 1
    assert gap(fused.cpu().numpy(), fuse(raw, dark, "max").numpy()) <= 1


def test_a_pair_with_missing_pixels_gives_the_cpus_picture_after_one_wait(pretend):
    columns = np.indices(IR.shape)[1]
    pair = Picture(IR, valid=columns > 9), Picture(VI, valid=columns < 70)
    for _ in range(WARM):
        pretend.take_events()
        fused = fuse(*pair, "bcmfifuse-lite")
    assert pretend.totals(pretend.take_events())["host waits"] == 1
    np.testing.assert_allclose(fused, fuse(*pair, "bcmfifuse-lite", "cpu").astype(int), atol=1)
