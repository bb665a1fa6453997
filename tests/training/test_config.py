from pathlib import Path

import pytest

from boxrt import InputError
from boxrt.training.config import Stage, TrainingConfig

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def test_defaults_match_the_paper():
    config = TrainingConfig()
    assert [
        (stage.steps, stage.rate, stage.warm_up, stage.soft_share, stage.self_tracking)
        for stage in config.stages
    ] == [
        (50_000, 2e-4, 7_500, 0, True),
        (50_000, 3e-5, 7_500, 0.8, True),
        (10_000, 3e-5, 7_500, 0.8, False),
    ]
    assert (config.batch_size, config.optimizer, config.unfreeze_base) == (128, "adam", False)
    assert (config.no_boxes_share, config.first_frame_share) == (0.25, 0.5)


def test_example_configs_load_and_train_paper_equals_the_defaults():
    configs = {
        path.stem: TrainingConfig.load(path) for path in EXAMPLES_DIRECTORY.glob("train_*.toml")
    }
    assert configs["train_paper"].model_dump() == TrainingConfig().model_dump()


def test_scaling_steps_preserves_stage_proportions():
    stages = TrainingConfig().scale_to_steps(220).stages
    assert [(stage.steps, stage.warm_up) for stage in stages] == [(100, 15), (100, 15), (20, 15)]


@pytest.mark.parametrize("steps", [1, 2, 3, 17, 1_000_003])
def test_scaled_schedule_ends_without_self_tracking(steps):
    config = TrainingConfig().scale_to_steps(steps)
    assert config.steps == steps
    assert not config.locate_step(steps - 1)[0].self_tracking


def test_each_stage_warms_up_and_decays():
    config = TrainingConfig(
        stages=[Stage(steps=6, rate=4, warm_up=2), Stage(steps=2, rate=1, warm_up=2)]
    )
    rates = [stage.get_learning_rate(index) for stage, index in map(config.locate_step, range(8))]
    assert rates == [2, 4, 4, 3, 2, 1, 0.5, 1]


def test_config_with_bom_and_crlf_loads(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfseed = 3\r\n\r\nmax_grad_norm = 2\r\n")
    assert TrainingConfig.load(tmp_path / "a.toml") == TrainingConfig(seed=3, max_grad_norm=2.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 2", "batchsize: Extra inputs"),
        ("batch_size = 0", "batch_size: .* greater than 0, got 0"),
        ("batch_size = true", "batch_size: .* got True"),
        ("validation_fraction = 1", "validation_fraction: .* less than 1, got 1"),
        ("stages = []", "stages: .* at least 1"),
        ("[[stages]]\nsteps = 9\nrate = 1e-3", r"stages\[0\]: warm_up is 7500, but steps is 9"),
        ("[[stages]]\nsteps = 9000\nrate = nan", r"stages\[0\].rate"),
        ("seed: 3", "is not valid UTF-8 TOML.*line 1"),
    ],
)
def test_invalid_config_error_names_the_field(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        TrainingConfig.load(tmp_path / "a.toml")
