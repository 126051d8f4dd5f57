"""Train a weight-normalized convolutional classifier with an early exit on 8x8 digits."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

import jitops as jo

BATCH = 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()


def relu(x):
    return np.where(x > 0, x, 0)


class Classifier(jo.nn.Module):
    def __init__(self, rng):
        self.stem = jo.nn.Conv2d(1, 16, 3, padding=1, weight_norm=True, rng=rng)
        self.exit = jo.nn.Linear(None, 10, rng=rng)
        self.trunk = jo.nn.ModuleList(
            jo.nn.Conv2d(None, channels, 3, stride, padding=1, weight_norm=True, rng=rng)
            for channels, stride in [(32, 1), (64, 2)]
        )
        self.out = jo.nn.Linear(None, 10, rng=rng)
        self.rng = rng

    def shallow(self, images):
        features = relu(self.stem(images))
        return self.exit(features.reshape(-1, 16 * 8 * 8)), features

    def deep(self, features):
        for conv in self.trunk:
            features = relu(conv(features))
        features = jo.nn.dropout(features, 0.3, training=self.training, rng=self.rng)
        return self.out(features.reshape(-1, 64 * 4 * 4))

    def loss(self, images, labels):
        early, features = self.shallow(images)
        return sum(jo.losses.softmax_cross_entropy(y, labels) for y in (early, self.deep(features)))

    @jo.no_grad()
    def score(self, images, labels, threshold):
        """The accuracy, and the share of images that never reach the trunk."""
        early, rest, left = jo.nn.early_exit(*self.shallow(images), threshold)
        guesses = np.empty_like(labels)
        guesses[left], guesses[~left] = early.argmax(1), self.deep(rest).argmax(1)
        return float((guesses == labels).mean()), float(left.mean())


rng, digits = np.random.default_rng(0), load_digits()
order = rng.permutation(len(digits.target))
images = (digits.images[order, None] / 8 - 1).astype(np.float32)
images, labels = jo.to_device((images, digits.target[order]), args.device)
count = 1350  # to train on; the other 447 are held out

model = Classifier(rng).to(args.device)
optimizer = jo.optim.Adam(model, jo.schedules.one_cycle(0.005, args.epochs * count // BATCH))
for _ in (progress := tqdm(range(args.epochs), unit="epoch")):
    summary = jo.Summary()
    for batch in rng.permutation(count).reshape(-1, BATCH):
        loss = model.loss(images[batch], labels[batch])
        optimizer.zero_grads()
        loss.backward()
        optimizer.step()
        summary.add({"loss": loss})
    progress.set_postfix(summary.means())

held_out = images[count:], labels[count:]
accuracy, share = model.eval().score(*held_out, threshold=0.05)
print(f"held-out accuracy: {accuracy:.1%}, with {share:.0%} of the images leaving early")

accuracies, shares = np.transpose([model.score(*held_out, t) for t in np.geomspace(1e-5, 1, 25)])
plt.plot(100 * shares, 100 * accuracies, marker=".")
plt.ylim(95, 100)
plt.xlabel("images that leave early (%)")
plt.ylabel("held-out accuracy (%)")
plt.show()
