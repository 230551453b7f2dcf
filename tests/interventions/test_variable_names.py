"""Variable names that contain separators, quotes or control characters."""

import csv

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.logger import configure

from effectwrap import (
    AdaptiveCurriculum,
    InterventionCurriculum,
    Variable,
    evaluate_protocols,
    make,
    metrics,
)
from effectwrap.sb3 import EffectCallback


def make_env(names):
    variables = [Variable(name, (0, 1), apply=lambda env, value: None) for name in names]
    return InterventionCurriculum(make("CartPole-v1"), variables=variables)


def test_progress_csv_has_one_column_per_metric_for_any_variable_name(tmp_path):
    names = [
        "a,b",
        "a%2Cb",
        "a%252Cb",
        "a_b",
        '"a',
        "a\nb",
        "a\rb",
        "a\u2028b",
        "a#b",
        "\0",
        "\ud800",
    ]
    model = A2C("MlpPolicy", AdaptiveCurriculum(make_env(names)))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(20, EffectCallback(), log_interval=1)
    text = (tmp_path / "progress.csv").read_text()
    header, *rows = csv.reader(text.splitlines(), strict=True)
    assert {len(row) for row in rows} == {len(header)}
    assert len({key for key in header if "adaptive_reach/" in key}) == 2 * len(names)
    assert "#" not in text


@pytest.mark.parametrize("name", ["mass:torso", "pole length (m)", "θ", "slip %"])
def test_csv_safe_name_is_unchanged_in_metric_keys(name):
    assert f"adaptive_reach/{name}_low" in metrics(AdaptiveCurriculum(make_env([name])))


def test_default_protocols_do_not_split_a_name_at_its_comma():
    scores = evaluate_protocols(lambda _: 0, make_env(["length, m"]), episodes=1, progress=False)
    assert list(scores["length, m A"].values[0]) == ["length, m"]
