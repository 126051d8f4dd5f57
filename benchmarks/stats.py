import abc

import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed, finish

SIZES = [1_024, 1_048_576, 10_485_760]


def normal(size, *trailing):
    return np.random.default_rng(0).standard_normal(size, np.float32).reshape(-1, *trailing)


class TimedOp(Timed):
    """An op on an array whose last axes are `trailing`, with `parameters` of those shapes."""

    params = (SIZES, DEVICES)
    trailing, parameters = (1024,), ()

    def arguments(self, size):
        return normal(size, *self.trailing), *(np.ones(s, np.float32) for s in self.parameters)

    def prepare(self, size, put):
        self.args = put(self.arguments(size))
        self.time_with_backward(size, "cpu")  # compiles
        return lambda: self.op(*self.args)

    def time_with_backward(self, size, device):
        value, pullback = jo.vjp(self.op, *self.args)
        pullback(value)
        finish(device)

    @abc.abstractmethod
    def op(self, *args):
        """The call to measure."""


class MomentsOfRows(TimedOp):
    def op(self, x):
        return jo.moments(x, 1)


class MomentsOfColumns(TimedOp):
    def op(self, x):
        return jo.moments(x, 0)


class WeightedMoments(TimedOp):
    parameters = (1024,)

    def op(self, x, weights):
        return jo.moments(x, 1, weights=weights)


class LayerNorm(TimedOp):
    parameters, op = (1024, 1024), staticmethod(jo.layer_norm)


class RmsNorm(TimedOp):
    parameters, op = (1024,), staticmethod(jo.rms_norm)


class WeightNorm(TimedOp):
    op = staticmethod(jo.weight_norm)

    def arguments(self, size):
        return normal(size, 1024), np.ones(size // 1024, np.float32)


class BatchNorm(TimedOp):
    trailing, parameters, op = (16, 8, 8), (16, 16), staticmethod(jo.batch_norm)


class BatchNormChannelsLast(BatchNorm):
    trailing = (8, 8, 16)

    def op(self, x, weight, bias):
        return jo.batch_norm(x, weight, bias, channel_axis=-1)


class GroupNorm(BatchNorm):
    def op(self, x, weight, bias):
        return jo.group_norm(x, 4, weight, bias)


class InstanceNorm(BatchNorm):
    op = staticmethod(jo.instance_norm)


class Softmax(TimedOp):
    op = staticmethod(jo.softmax)


class LogSumExp(TimedOp):
    op = staticmethod(jo.logsumexp)


class LogCumSumExp(TimedOp):
    op = staticmethod(jo.logcumsumexp)
