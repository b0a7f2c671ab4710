import numpy as np
import pytest

from deepkernel import datasets, transfer


def test_no_pair_spans_two_trajectories():
    X, Y = transfer.pairs([np.arange(5), np.arange(10, 12), np.arange(20, 23)], lag=2)
    assert (X.tolist(), Y.tolist()) == ([0, 1, 2, 20], [2, 3, 4, 22])


def test_one_trajectory_is_not_copied(rng):
    frames = rng.normal(size=(9, 2, 3))
    for delays in (1, 3):
        assert all(np.shares_memory(part, frames) for part in transfer.pairs(frames, delays=delays))


def test_a_list_of_numbers_is_one_trajectory():
    assert transfer.pairs([1.0, 2.0, 4.0])[1].tolist() == [2, 4]


def test_delays_lie_on_a_last_axis_with_the_newest_last():
    X, Y = transfer.pairs([np.arange(7), np.arange(5)], delays=3, spacing=2)
    assert (X.tolist(), Y.tolist()) == ([[0, 2, 4], [1, 3, 5]], [[1, 3, 5], [2, 4, 6]])
    assert transfer.delay_embedding(np.zeros((7, 2)), 3).shape == (5, 2, 3)


@pytest.mark.parametrize(
    ("trajectories", "options", "message"),
    [
        (
            [np.zeros(3), np.zeros(5)],
            {"lag": 5},
            "needs 6 frames, and the longest trajectory has 5",
        ),
        (np.zeros(5), {"delays": 5}, "5 delays needs 6 frames"),
        (np.zeros((100, 3)).tolist(), {}, "100 trajectories of 3 numbers, or one of 100 frames"),
        ([], {}, "longest trajectory has 0"),
        (
            [np.zeros(3), np.array([0, 1, np.nan])],
            {},
            r"trajectories\[1\] has the value nan in row 2.*gap",
        ),
        ([np.zeros((3, 2)), np.zeros((2, 3))], {}, "Trajectory 1 has frames of shape"),
        (np.zeros(5), {"lag": 0}, "lag must be a positive integer"),
        (np.zeros(5), {"lag": 0.5}, "lag must be a positive integer"),
    ],
)
def test_bad_trajectories_are_refused(trajectories, options, message):
    with pytest.raises(ValueError, match=message):
        transfer.pairs(trajectories, **options)


@pytest.mark.slow
def test_the_prinz_trajectory_has_the_boltzmann_distribution():
    edges = np.linspace(-1.2, 1.2, 2401)
    weights = np.exp(-datasets.prinz_potential(edges) / 2)
    folded = np.abs(datasets.prinz(30_000, seed=0))  # which is blind to the slowest mode
    for limit in (0.15, 0.45, 0.8):
        expected = weights[np.abs(edges) < limit].sum() / weights.sum()
        assert abs(np.mean(folded < limit) - expected) < 0.02
