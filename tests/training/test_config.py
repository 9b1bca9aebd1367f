import inspect

import pytest
import torch

import pyfuse
from pyfuse.errors import InputError
from pyfuse.training import config
from pyfuse.training.config import SETTINGS
from pyfuse.training.optimiser import one_cycle


def load_config(path=None, **settings):
    return config.load_config(path, settings)


TOML = 'preset = "bcmfifuse-paper"  # für später\nsteps = 7\nbatch = 4\n\n[weights]\nssim = 3\ntriplet = 0\n'


def test_overrides_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "run.toml").write_text(TOML, encoding="utf-8")
    chosen = load_config(tmp_path / "run.toml", batch=2, weights={"detail": 9})
    assert (chosen.batch, chosen.steps, chosen.epochs, chosen.resize) == (2, 7, 0, 352)
    assert chosen.weights == {"intensity": 50, "detail": 9, "ssim": 3, "reconstruction": 5}
    assert load_config(tmp_path / "run.toml", epochs=2).steps == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "plain.toml").write_bytes(TOML.encode())
    (tmp_path / "windows.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "windows.toml") == load_config(tmp_path / "plain.toml")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(TOML.encode("cp1252"), "UTF-8"), (b"seed = 1\nsteps = = 3", "line 2"), (b"stpes = 3", "did you mean steps")],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.toml: .*{cause}"):
        load_config(tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"colour": 1}, "unknown setting 'colour'"),
        ({"preset": "m8"}, "unknown preset 'm8'.*bcmfifuse-m7"),
        ({"architecture": "unet"}, "unknown architecture 'unet'"),
        ({"batch": 0}, "batch must be greater than 0, not 0"),
        ({"batch": True}, "batch must be a valid integer"),
        ({"steps": 1.5}, "steps must be a valid integer"),
        ({"steps": 0}, "steps or epochs"),
        ({"steps": 1, "epochs": 1}, "steps and epochs"),
        ({"learning_rate": float("nan")}, "learning_rate must be a finite number"),
        ({"learning_rate": "1e-3"}, "learning_rate must be a valid number"),
        ({"precision": "half"}, "precision must be 'float32', 'bfloat16' or"),
        ({"weights": 3}, "weights must be a valid dictionary"),
        ({"weights": {"ssim": -1}}, r"weights\.ssim must be"),
        ({"weights": {"adversarial": 1}}, "unknown bcmfifuse loss term 'adversarial'"),
        ({"preset": "plain", "weights": {"intensity": 0, "signed_detail": 0, "ssim": 0}}, "weight one of"),
        ({"options": {"channels": 3}}, "unknown bcmfifuse option 'channels'"),
        ({"options": {"ffb": "false"}}, r"options\.ffb must be a valid boolean"),
        ({"augment": {"flip": 2}}, r"augment\.flip must be less than or equal to 1"),
        ({"window": ["cold", 1]}, r"window\.0 must be a valid number"),
        ({"zoom": 2}, "zoom must be less than or equal to 1"),
        ({"augment": {"spin": 1}}, "unknown augmentation 'spin'"),
        ({"resize": 32}, "crop = 64 does not fit"),
        ({"preset": "bcmfifuse-paper", "batch": 1}, "triplet .* batch must be 2"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(settings, cause):
    with pytest.raises(InputError, match=cause) as error:
        load_config(**settings)
    assert "\n" not in str(error.value)


def test_ablations_follow_table_5():
    ticks = {"cmfc": "0011111", "ffb": "0101111", "hpdcb": "0110111", "reconstruction": "0111011", "triplet": "0111101"}
    configs = [load_config(preset=f"bcmfifuse-m{number}") for number in range(1, 8)]
    blocks = {"cmfc": True, "ffb": True, "hpdcb": True}
    for part, row in ticks.items():
        present = [part in c.weights or (blocks | c.options).get(part, False) for c in configs]
        assert present == [tick == "1" for tick in row], part


def test_one_cycle_is_torchs():
    optimiser = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=47)
    for step in range(1, 48):
        assert 2e-3 * one_cycle(step, 47) == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 10])
def test_the_shortest_cycles_still_learn(steps):
    assert 0.5 < max(one_cycle(step + 1, steps) for step in range(steps)) <= 1


def test_the_default_recipe_serves_the_gan_too():
    assert load_config(architecture="two-branch-gan").weights.keys() == load_config().weights.keys() - {"peaks"}


def test_every_setting_is_a_keyword_of_train():
    assert set(SETTINGS) <= inspect.signature(pyfuse.train).parameters.keys()
