"""Train a character LSTM encoder-decoder to reproduce words that it has not seen."""

import argparse
import os
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

import jitops as jo

END, LONGEST = 26, 8  # the letters are 0 to 25

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()


class Copier(jo.nn.Module):
    def __init__(self, width, rng):
        self.embed = jo.nn.Embedding(END + 1, 32, rng=rng)
        self.encoder = jo.nn.LSTM(32, width, batch_first=True, rng=rng)
        self.decoder = jo.nn.LSTM(32, width, batch_first=True, rng=rng)
        self.out = jo.nn.Linear(width, END + 1, rng=rng)

    def encode(self, words):
        # Read backwards, the first letter is the freshest when decoding starts.
        return self.encoder(self.embed(self.ids(w[::-1] for w in words)), lengths=lengths(words))[1]

    def loss(self, words):
        targets = self.ids(words)
        inputs = np.roll(targets, 1, axis=1)  # END, then the letters so far
        y, _ = self.decoder(self.embed(inputs), self.encode(words), lengths=lengths(words) + 1)
        counted = (inputs != END) | (targets != END)  # the letters and one END
        return jo.losses.softmax_cross_entropy(self.out(y), targets, weights=counted)

    @jo.no_grad()
    def reproduce(self, words):
        def step(tokens, state):
            y, state = self.decoder(self.embed(tokens[:, None]), state)
            return self.out(y[:, 0]), state

        start = self.ids(words)[:, -1]
        found = jo.nn.greedy_decode(step, start, self.encode(words), end=END, max_length=LONGEST)
        rows = zip(*jo.to_device(found, "cpu"), strict=True)
        return ["".join(chr(ord("a") + i) for i in row[:n]) for row, n in rows]

    def ids(self, words):
        rows = [[ord(c) - ord("a") for c in w] + [END] * (LONGEST + 1 - len(w)) for w in words]
        return jo.to_device(np.array(rows), self.device)


def lengths(words):
    return np.array([len(word) for word in words])


# The vocabulary of Python's own standard library.
text = " ".join(file.read_text("utf8") for file in Path(os.__file__).parent.glob("*.py"))
rng = np.random.default_rng(0)
words = rng.permutation(sorted(set(re.findall(rf"\b[a-z]{{2,{LONGEST}}}\b", text.lower()))))
unseen, seen = words[:500], words[500:]

model = Copier(128, rng).to(args.device)
optimizer = jo.optim.Adam(model, jo.schedules.one_cycle(0.01, args.steps), clip_norm=1)
losses = []
for _ in (progress := tqdm(range(args.steps), desc=f"{len(seen)} words")):
    loss = model.loss(rng.choice(seen, 64))
    optimizer.zero_grads()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)

copies = model.eval().reproduce(unseen)
print(", ".join(f"{word} -> {copy}" for word, copy in zip(unseen[:5], copies, strict=False)))
print(f"unseen words reproduced exactly: {np.mean(unseen == copies):.1%}")

plt.semilogy(losses, linewidth=0.5)
plt.xlabel("step")
plt.ylabel("cross-entropy per character")
plt.show()
