import numpy as np
from scipy import special

import jitops as jo
from tests.boxes.reference import upright
from tests.cases import Case


def reduced(losses, weights=None, reduction="mean"):
    weights = np.broadcast_to(1.0 if weights is None else weights, np.shape(losses))
    if reduction == "none":
        return losses * weights
    total = np.sum(losses * weights)
    return total if reduction == "sum" or not weights.sum() else total / weights.sum()


def smooth_hinge(p, t, gamma=1.0):
    z = np.where(t > 0, p, -p)
    return np.select([z >= 1, z <= 1 - gamma], [0, 1 - z - gamma / 2], (1 - z) ** 2 / (2 * gamma))


def focal(p, t, alpha=0.25, gamma=2.0):
    right = special.expit(p) * t + special.expit(-p) * (1 - t)
    balance = 1 if alpha is None else alpha * t + (1 - alpha) * (1 - t)
    return balance * (1 - right) ** gamma * (np.logaddexp(0, p) - t * p)


POINTWISE = {
    "squared_error": lambda p, t: (p - t) ** 2,
    "huber": lambda p, t, delta=1.0: special.huber(delta, p - t),
    "log_loss": lambda p, t, eps=1e-7: -t * np.log(p + eps) - (1 - t) * np.log(1 - p + eps),
    "logistic": lambda p, t: np.logaddexp(0, p) - t * p,
    "poisson": lambda p, t: np.exp(p) - t * p,
    "hinge": lambda p, t: np.maximum(0, 1 - np.where(t > 0, p, -p)),
    "smooth_hinge": smooth_hinge,
}


def cross_entropy(logits, targets):
    logs = special.log_softmax(logits, -1)
    if targets.shape == logits.shape:
        return -(targets * logs).sum(-1)
    return -np.take_along_axis(logs, targets[..., None], -1)[..., 0]


def list_mle(scores, relevance):
    def one(s, r):
        s = s[[i for i in sorted(range(len(s)), key=lambda i: -float(r[i])) if s[i] != -np.inf]]
        return sum(special.logsumexp(s[i:]) - s[i] for i in range(len(s)))

    return np.vectorize(one, [float], signature="(n),(n)->()")(scores, relevance)


def iou_loss(a, b):
    a, b = upright(a), upright(b)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    common = sides.clip(0).prod(-1)
    areas = sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b))
    return 1 - common / (areas - common)


def triplet(a, positive, negative, p=2):
    near, far = (np.linalg.norm(a - x, p, axis=-1) for x in (positive, negative))
    return reduced(special.expit(near - far) ** 2)


def n_pair(a, p, l2_reg):
    if not len(a):
        return 0.0
    return cross_entropy(a @ p.T, np.arange(len(a))).mean() + l2_reg * (a * a + p * p).sum()


def row(name, losses, inputs, grad, label="", *, waits=False, **options):
    """A row whose third input, if it has one, is the weights."""

    def call(p, t, weights=None, **options):
        return getattr(jo.losses, name)(p, t, weights=weights, **options)

    def reference(p, t, weights=None, reduction="mean", **options):
        return reduced(losses(p, t, **options), weights, reduction)

    def empty(rng):
        return tuple(x[:0] for x in inputs(rng)[:2])

    return Case(
        f"losses.{name}", inputs, reference, options, call, grad, empty, waits=waits, label=label
    )


def pairs(name, weighted=False):
    def inputs(rng):
        p = rng.uniform(0.05, 0.95, (3, 5)) if name == "log_loss" else rng.normal(0, 1.5, (3, 5))
        t = rng.integers(0, 2, (3, 5)) if "hinge" in name else rng.random((3, 5))
        return (p, t, rng.random((3, 1))) if weighted else (p, t)

    return inputs


def boxes(rng):
    return np.concatenate([rng.uniform(0, 3, (2, 3, 2)), rng.uniform(4, 8, (2, 3, 2))], -1)


def normal(*shapes):
    return lambda rng: tuple(rng.normal(size=shape) for shape in shapes)


CASES = [
    *(
        row(name, f, pairs(name), (0,) if "hinge" in name else (0, 1))
        for name, f in POINTWISE.items()
    ),
    row("sigmoid_focal", focal, pairs("", True), (0, 1, 2)),
    row("sigmoid_focal", focal, pairs(""), (0, 1), "any power", alpha=None, gamma=1.5),
    row("huber", POINTWISE["huber"], pairs("", True), (0, 1, 2), "weighted", delta=0.5),
    row(
        "smooth_hinge",
        smooth_hinge,
        pairs("hinge", True),
        (0, 2),
        "none",
        gamma=2.0,
        reduction="none",
    ),
    row(
        "softmax_cross_entropy",
        cross_entropy,
        lambda rng: (rng.normal(size=(2, 3, 5)), rng.integers(0, 5, (2, 3)), rng.random((2, 3))),
        (0, 2),
        "ids",
        waits=True,
    ),
    row(
        "softmax_cross_entropy",
        cross_entropy,
        lambda rng: (rng.normal(size=(3, 5)), rng.dirichlet(np.ones(5), 3)),
        (0, 1),
        "probabilities",
        waits=True,
        reduction="sum",
    ),
    row(
        "list_mle",
        list_mle,
        lambda rng: (rng.normal(size=(3, 6)), rng.integers(0, 4, (3, 6))),
        (0,),
    ),
    row("box_iou_loss", iou_loss, lambda rng: (boxes(rng), boxes(rng)), (0, 1), reduction="none"),
    Case("losses.n_pair", normal((4, 3), (4, 3)), n_pair, {"l2_reg": 0.1}, grad=(0, 1)),
    *(
        Case(
            "losses.softmax_triplet",
            normal(*[(4, 3)] * 3),
            triplet,
            {"p": p},
            grad=(0, 1, 2),
            label=f"L{p}",
        )
        for p in (1, 2)
    ),
]
