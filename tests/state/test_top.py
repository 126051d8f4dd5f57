import numpy as np

import jitops as jo


def test_against_a_sorted_table(device, rng, monkeypatch):
    monkeypatch.setattr("jitops.state.top.SHORTLIST", 4)
    top, table = jo.state.TopN(200, device=device.name), {}
    ranked = []
    for step in range(25 if device.simulated else 400):
        ids = rng.integers(0, 200, 60 if step % 50 == 0 else 3)
        if step % 3 == 1:  # hit the shortlist itself
            ids = np.array(ranked[: rng.integers(6)], int)
        if step % 4 == 3:
            top.remove(device.put(ids))
            table = {i: score for i, score in table.items() if i not in ids}
        else:
            scores = rng.integers(-20, 20, len(ids)).astype(float)
            top.insert(*device.put((ids, scores)))
            table.update(zip(ids.tolist(), scores.tolist(), strict=True))
        ranked, n = sorted(table, key=lambda i: (-table[i], i)), rng.choice([0, 1, 3, 3, 5, 300])
        ids, scores = device.get(top.best(n))
        assert ids.tolist() == ranked[:n] and scores.tolist() == [table[i] for i in ranked[:n]]
    assert len(top) == len(table)


def test_the_lowest_scores_are_not_absent(device):
    top = jo.state.TopN(4, device=device.name)
    assert device.get(top.best(2))[0].size == 0
    top.insert([3, 1, 2], [-np.inf, np.finfo(np.float32).min, np.inf])
    assert device.get(top.best(4))[0].tolist() == [2, 1, 3]


def test_refused_calls(device, refused):
    top = jo.state.TopN(4, device=device.name)
    top.insert(0, 1.0)
    with refused(top, ValueError, "scores must not be NaN, got one at position 1"):
        top.insert([0, 1], [2.0, np.nan])
    with refused(top, IndexError, r"ids\[1\]"):
        top.insert([0, 4], 2.0)
    with refused(top, IndexError, r"ids\[1\]"):
        top.remove([0, -1])
