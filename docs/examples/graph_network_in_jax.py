import jax
import jax.numpy as jnp
import numpy as np

import jitops as jo

# Three communities, with four edges in five inside one. A tenth of the nodes are labelled.
rng = np.random.default_rng(0)
nodes, classes, labelled = 600, 3, 60
community = np.arange(nodes) % classes
receivers = np.repeat(np.arange(nodes), 12)
senders = rng.integers(nodes // classes, size=receivers.size) * classes + community[receivers]
senders = np.where(rng.random(senders.size) < 0.2, rng.integers(nodes, size=senders.size), senders)
features = jnp.asarray(np.eye(classes, 8)[community] + rng.normal(size=(nodes, 8)))


def network(weights):
    x = features
    for layer in weights:
        attention = jo.segment_softmax(jo.gather(x @ layer["send"], senders), receivers, nodes)
        messages = jo.layer_norm(x) @ layer["message"]
        x = jo.propagate(messages, senders, receivers, nodes, weights=attention)
    return x


def loss(weights):
    return jo.losses.softmax_cross_entropy(network(weights)[:labelled], community[:labelled])


@jax.jit
def train(weights):
    def step(weights, count):
        rate = jo.schedules.cosine_decay(0.5, 100)(count)
        value, slopes = jax.value_and_grad(loss)(weights)
        return jax.tree.map(lambda w, g: w - rate * g, weights, slopes), value

    return jax.lax.scan(step, weights, jnp.arange(100))


weights, losses = train(
    [{"send": jnp.zeros(8), "message": 0.3 * rng.normal(size=(8, n))} for n in (8, classes)]
)
right = (network(weights).argmax(1) == community)[labelled:].mean()
print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}; {right:.0%} of the other nodes are right")
assert right > 0.9
