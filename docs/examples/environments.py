import matplotlib.pyplot as plt
import numpy as np

import jitops as jo

rng = np.random.default_rng(0)
batch, longest = 16, 60


def starts(count):
    angle = rng.uniform(0, 2 * np.pi, count)
    return rng.uniform(2, 6, (count, 1)) * np.stack([np.cos(angle), np.sin(angle)], axis=1)


def observe(position):
    return position + rng.normal(scale=0.8, size=position.shape)


world = {"position": starts(batch), "velocity": np.zeros((batch, 2))}
history = jo.state.FrameHistory(batch, 4, 2)
history.reset(observe(world["position"]))
buffer = jo.state.EpisodeBuffer({"position": np.zeros(2), "reward": 0.0}, batch, longest)
paths, returns = [], []

for _ in range(200):
    action = -0.02 * history.read().mean(axis=1)
    world["velocity"] = 0.75 * world["velocity"] + action + rng.normal(0, 0.03, (batch, 2))
    world["position"] += world["velocity"]
    distance = np.linalg.norm(world["position"], axis=1)
    step = {"position": world["position"], "reward": -distance}
    buffer.append(jo.state.check_finite(step, "step"))
    history.push(observe(world["position"]))

    done = np.flatnonzero((distance < 0.4) | (buffer.lengths() == longest))
    episodes, lengths = buffer.read(done)
    paths += [path[:length] for path, length in zip(episodes["position"], lengths, strict=True)]
    returns += list(episodes["reward"].sum(axis=1))  # the padding is 0
    buffer.clear(done)
    jo.state.assign_rows(world, {"position": starts(done.size), "velocity": 0}, done)
    history.reset(observe(world["position"][done]), done)

figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.8), layout="constrained")
for path in paths:
    left.plot(*path.T, linewidth=0.7)
left.set(title=f"{len(paths)} episodes", aspect="equal")
right.scatter([len(path) for path in paths], returns, s=10)
right.set(xlabel="steps", ylabel="return")
plt.show()
