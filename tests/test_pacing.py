"""The choice between threads and the caller alone, on made-up times."""

import numpy as np

import mgrt
from mgrt._core.pacing import Pace


def share_alone(pace, alone, threaded, runs=20_000):
    choices = []
    for _ in range(runs):
        choices.append(pace.alone)
        pace.record(alone if pace.alone else threaded)
    return np.mean(choices)


def test_it_follows_the_faster_way_and_seldom_tries_the_other():
    pace = Pace()
    assert 0 < share_alone(pace, alone=150, threaded=90) < 0.005
    assert share_alone(pace, alone=150, threaded=300) > 0.75
    assert 0.995 < share_alone(pace, alone=150, threaded=300) < 1
    assert share_alone(pace, alone=150, threaded=145) > 0.995
    assert share_alone(pace, alone=150, threaded=90) < 0.25


def test_results_do_not_depend_on_the_choice():
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal((n, 96), np.float32) for n in (200, 96))
    layer = mgrt.compile(lambda x: mgrt.tanh(x @ weights))
    with mgrt.env.override(max_threads=2):
        assert len({layer(x).tobytes() for _ in range(100)}) == 1
