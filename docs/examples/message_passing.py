import matplotlib.pyplot as plt
import numpy as np

import jitops as jo

# A graph of three communities. Most edges stay inside one, and each node has an edge to itself.
rng = np.random.default_rng(0)
nodes, classes = 600, 3
community = np.arange(nodes) % classes
receivers = np.repeat(np.arange(nodes), 12)
senders = rng.integers(nodes // classes, size=receivers.size) * classes + community[receivers]
senders = np.where(rng.random(senders.size) < 0.15, rng.integers(nodes, size=senders.size), senders)
senders[::12] = np.arange(nodes)
features = 1.2 * np.eye(classes, 8)[community] + rng.normal(size=(nodes, 8))
labelled = np.arange(nodes // 10)


def layer(weights):
    scores = jo.gather(features @ weights["send"], senders)
    scores = np.tanh(scores + jo.gather(features @ weights["receive"], receivers))
    attention = jo.segment_softmax(scores, receivers, nodes)
    return jo.propagate(features @ weights["message"], senders, receivers, nodes, weights=attention)


def loss(weights):
    logits = layer(weights)[labelled]
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[labelled, community[labelled]])


shapes = {"message": (8, classes), "send": (8,), "receive": (8,)}
weights = {name: 0.1 * rng.normal(size=shape) for name, shape in shapes.items()}
losses = []
for _ in range(80):
    value, gradients = jo.value_and_grad(loss)(weights)
    weights = {name: weights[name] - 0.3 * gradients[name] for name in weights}
    losses.append(value)

figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), layout="constrained")
axes[0].plot(losses)
axes[0].set(title="Loss on the labelled nodes", xlabel="step")
plane = np.array([[1, 0], [-0.5, 0.87], [-0.5, -0.87]])
for ax, name, logits in (
    (axes[1], "Own features", features[:, :classes]),
    (axes[2], "After the layer", layer(weights)),
):
    accuracy = np.mean((logits.argmax(axis=1) == community)[labelled.size :])
    ax.scatter(*(logits @ plane).T, c=community, s=8, cmap="viridis")
    ax.set(title=f"{name}: {accuracy:.0%} right", xticks=[], yticks=[])
plt.show()
