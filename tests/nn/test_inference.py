import numpy as np
import pytest

import jitops as jo
from jitops import nn


def test_greedy_decode_equals_decoding_each_row_alone(device, rng):
    table, start = rng.normal(size=(7, 6, 6)), np.arange(6)

    def alone(token):
        row = []
        for t in range(7):
            token = table[t, token].argmax()
            if token == 2:
                break
            row.append(token)
        return row

    def step(tokens, t):
        return jo.Variable(device.put(table))[t][tokens], t + 1

    tokens, lengths = device.get(nn.greedy_decode(step, device.put(start), 0, end=2, max_length=7))
    rows = [alone(token) for token in start]
    assert len({len(row) for row in rows}) > 1
    assert lengths.tolist() == [len(row) for row in rows]
    assert tokens.tolist() == [row + [2] * (7 - len(row)) for row in rows]


def test_greedy_decode_stops_once_every_row_has():
    fed = []

    def step(tokens, state):
        fed.append(tokens.tolist())
        return np.eye(9)[(tokens - 1) % 9], state

    tokens, lengths = nn.greedy_decode(step, [1, 3], end=0, max_length=100, pad=-1)
    assert fed == [[1, 3], [0, 2], [0, 1]] and lengths.tolist() == [0, 2]
    assert tokens.shape == (2, 100) and tokens[:, :3].tolist() == [[-1, -1, -1], [2, 1, -1]]
    assert nn.greedy_decode(step, [1, 3], end=0, max_length=0)[0].shape == (2, 0)
    assert nn.greedy_decode(step, [], end=0, max_length=3)[0].shape == (0, 3)
    assert len(fed) == 3


def test_greedy_decode_with_torch():
    torch = pytest.importorskip("torch")

    def step(tokens, state):
        return torch.nn.functional.one_hot(tokens - 1, 4).float(), state

    tokens, lengths = nn.greedy_decode(step, torch.tensor([3]), end=0, max_length=4)
    assert torch.equal(tokens, torch.tensor([[2, 1, 0, 0]])) and lengths.tolist() == [2]


@pytest.mark.parametrize(
    "step, start, error",
    [
        (None, [0], TypeError),
        (lambda tokens, state: np.ones((1, 5)), [0], TypeError),
        (lambda tokens, state: (np.ones((2, 5)), state), [0], ValueError),
        (lambda tokens, state: (np.ones((1, 3)), state), [0], ValueError),
        (print, 0, ValueError),
        (print, [0.5], TypeError),
    ],
)
def test_greedy_decode_refuses(step, start, error):
    with pytest.raises(error, match="step|start"):
        nn.greedy_decode(step, start, end=3, max_length=2)


@pytest.mark.parametrize(
    "threshold, mask", [(0, [0, 0, 0, 0]), (0.5, [1, 1, 0, 0]), (1.01, [1, 1, 1, 0])]
)
def test_early_exit_at_the_extremes(device, threshold, mask):
    logits = np.array([[1e4, 0, 0], [-np.inf, 0, -np.inf], [7, 7, 7], [np.nan, 9, 0]])
    leaving, staying, got = device.call(nn.early_exit, logits, np.arange(4), threshold)
    assert got.tolist() == mask
    np.testing.assert_equal([leaving, staying], [logits[got], np.arange(4)[~got]])


def test_early_exit_refuses():
    with pytest.raises(ValueError, match="2 rows"):
        nn.early_exit(np.ones((2, 3)), np.ones(3), 0.5)
    with pytest.raises(ValueError, match="logits"):
        nn.early_exit(np.ones(3), np.ones(3), 0.5)
    with pytest.raises(ValueError, match="threshold"):
        nn.early_exit(np.ones((2, 3)), np.ones(2), np.nan)


def test_discrete_action_value(device):
    values = jo.Variable(device.put(np.array([[1.0, 4.0, 4.0], [0.0, -1.0, -np.inf]])))
    q = nn.DiscreteActionValue(values)
    advantage = q.compute_advantage(device.put(np.array([0, 1], np.int32)))
    advantage.sum().backward()
    got = device.get([q.greedy_actions, q.max, advantage, values.grad])
    np.testing.assert_equal(got, [[1, 0], [4, 0], [-3, -1], [[1, -1, 0], [-1, 1, 0]]])
    for wrong in ([0, 3], [-1, 0]):
        with pytest.raises(IndexError, match=r"actions must be in \[0, 3\)"):
            q.evaluate_actions(wrong)
    with pytest.raises(ValueError, match="actions"):
        q.evaluate_actions([0])
    with pytest.raises(ValueError, match="q_values"):
        nn.DiscreteActionValue(values[0])


def test_quadratic_action_value(device):
    mu, v = np.float32([[0.5, 3], [-4, 0]]), np.float32([[10], [20]])
    mat = np.float32([np.diag([1, 2]), np.diag([4, 1])])
    free = nn.QuadraticActionValue(*device.put((mu, mat, v)))
    np.testing.assert_equal(device.get([free.greedy_actions, free.max]), [mu, [10, 20]])
    q = nn.QuadraticActionValue(*device.put((mu, mat, v)), np.array([-1, -1]), 2.0)
    actions, best, advantage = device.get(
        [q.greedy_actions, q.max, q.compute_advantage(mu.tolist())]
    )
    np.testing.assert_equal([actions, best, advantage], [[[0.5, 2], [-1, 0]], [9, 2], [1, 18]])
    assert actions.dtype == best.dtype == np.float32


@pytest.mark.parametrize(
    "change, message",
    [
        ({"mu": np.ones(2)}, "mu"),
        ({"mat": np.eye(2)}, "mat"),
        ({"v": np.ones(2)}, "v must"),
        ({"min_action": np.zeros(3)}, "min_action"),
        ({"min_action": 1, "max_action": [2, 0]}, "at most"),
    ],
)
def test_quadratic_action_value_refuses(change, message):
    good = {"mu": np.ones((3, 2)), "mat": np.ones((3, 2, 2)), "v": np.ones(3)}
    with pytest.raises(ValueError, match=message):
        nn.QuadraticActionValue(**{**good, **change})


def test_the_advantage_of_unsigned_values_is_negative():
    assert nn.DiscreteActionValue(np.uint8([[1, 3]])).compute_advantage([0]) == -2


def test_just_above_1_every_row_leaves():
    assert nn.early_exit(np.zeros((2, 7), np.float32), np.zeros(2), 1 + 1e-9)[2].all()
