import jitops as jo
from benchmarks.nn import training_step
from benchmarks.optim import noise
from benchmarks.races import Heat, row


@row("Adam step, 10M parameters", 2, args=([10_000_000],))
@row("Adam step, 10M parameters in 100 arrays", 2, args=([100_000] * 100,))
def adam(sizes):
    import torch

    ours, theirs = [], []
    for seed, size in enumerate(sizes):
        weights, grad = noise((2, size), seed)
        ours.append(jo.nn.Parameter(weights))
        theirs.append(torch.tensor(weights, requires_grad=True))
        ours[-1].grad, theirs[-1].grad = grad, torch.tensor(grad)
    optimizer, peer = jo.optim.Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1)
    return Heat(
        lambda: optimizer.step() or ours[-1].array,
        {"torch": lambda: peer.step() or theirs[-1]},
    )


@row("LSTM training step, batch 64, length 30, width 256", 1 / 1.5)
def lstm():
    import torch

    x, ours, theirs = noise((30, 64, 256)), jo.nn.LSTM(256, 256), torch.nn.LSTM(256, 256)
    ours.load_state_dict(theirs.state_dict())
    optimizer, tensor = torch.optim.SGD(theirs.parameters(), 1e-3), torch.from_numpy(x)

    def their_step():
        optimizer.zero_grad()
        y = theirs(tensor)[0]
        (y * y).mean().backward()
        optimizer.step()
        return y

    return Heat(training_step(ours, x), {"torch": their_step})
