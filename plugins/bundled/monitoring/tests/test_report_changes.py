"""The summary's answer to whether a run learnt."""

import math
from random import Random

import pytest
from miles_bundled_monitoring.report.changes import chance_of, change_of, summarise


def change(values):
    return change_of(dict(enumerate(values, 1)), {}, 100)


def noisy(mean_at, steps, seed):
    chance = Random(seed)
    return [mean_at(step) + chance.gauss(0, 0.08) for step in range(steps)]


@pytest.mark.parametrize(("t", "freedom", "chance"), [(9.925, 2, 0.01), (2.447, 6, 0.05), (2.921, 16, 0.01)])
def test_the_chance_is_that_of_the_tables_of_students_t(t, freedom, chance):
    assert chance_of(-0.5 * t, 0.5, freedom) == pytest.approx(chance, rel=1e-3)


@pytest.mark.parametrize("steps", [15, 40, 600])
def test_about_one_flat_run_in_100_is_said_to_change(steps):
    findings = [change(noisy(lambda step: 0.32, steps, seed))["finding"] for seed in range(300)]
    assert findings.count("unclear") >= 292


@pytest.mark.parametrize(
    ("mean_at", "steps", "finding"),
    [
        (lambda step: 0.3 + step / 100, 40, "rose"),
        (lambda step: 0.9 - step / 100, 40, "fell"),
        (lambda step: min(1, step / 20), 1000, "rose"),
    ],
)
def test_a_real_change_is_found_also_if_it_came_early(mean_at, steps, finding):
    assert {change(noisy(mean_at, steps, seed))["finding"] for seed in range(20)} == {finding}


def test_a_window_has_its_mean_and_the_scatter_around_its_line():
    start, end = change([1, 1, 6, 1, 1, *[0] * 5, 4, 5, 6, 7, 8])["windows"]
    assert start == {"first": 1, "last": 5, "mean": 2, "error": pytest.approx(math.sqrt(20 / 3 / 5))}
    assert end == {"first": 11, "last": 15, "mean": 6, "error": 0}


@pytest.mark.parametrize(
    ("values", "finding"),
    [
        ([0.5], "too few steps"),
        ([0] * 7 + [1] * 7, "too few steps"),
        ([0.1] * 30, "unclear"),
        ([0] * 29 + [0.25], "unclear"),
        ([0] * 15 + [1] * 15, "rose"),
        ([0] * 15 + [1] * 15 + [math.nan], "not finite"),
        ([math.nan], "not finite"),
        ([1e299, -1e299] * 15, "unclear"),
    ],
)
def test_odd_runs(values, finding):
    assert change(values)["finding"] == finding


@pytest.mark.parametrize(
    ("error", "rows", "finding"), [(0.05, 100, "unclear"), (0.01, 100, "rose"), (0, 2, "too few rows")]
)
def test_a_score_is_judged_by_the_noise_of_its_rows(error, rows, finding):
    scores = {step: 0.3 + step / 300 for step in range(31)}
    curves = {"eval/a": scores, "eval/a-stderr": dict.fromkeys(scores, error), "eval/a-pass@2": scores}
    (found,) = summarise(curves, {"a": rows})
    assert [(own["first"], own["last"], own["error"]) for own in found["windows"]] == [(0, 0, error), (30, 30, error)]
    assert found["finding"] == finding
