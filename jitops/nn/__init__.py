"""Modules that hold parameters and move between devices, and a few layers built on them."""

from jitops._pickling import publish as _publish
from jitops.nn.action_values import DiscreteActionValue, QuadraticActionValue
from jitops.nn.conv import Conv2d, ConvTranspose2d
from jitops.nn.inference import early_exit, greedy_decode
from jitops.nn.layers import Embedding, Linear, dropout
from jitops.nn.lstm import LSTM
from jitops.nn.module import Module, ModuleList
from jitops.nn.norms import BatchNorm, LayerNorm
from jitops.nn.parameter import Parameter

__all__ = [
    "LSTM",
    "BatchNorm",
    "Conv2d",
    "ConvTranspose2d",
    "DiscreteActionValue",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "QuadraticActionValue",
    "dropout",
    "early_exit",
    "greedy_decode",
]
_publish(__name__)
