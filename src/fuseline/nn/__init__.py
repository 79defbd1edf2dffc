"""Layers, losses, weights on disk and a training loop. Names and layouts are PyTorch's."""

from fuseline.nn._activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus, tanh
from fuseline.nn._attention import KeyValueCache, MultiheadAttention, attention
from fuseline.nn._convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from fuseline.nn._dropout import Dropout, dropout
from fuseline.nn._files import load, read_weights, save
from fuseline.nn._group_norm import GroupNorm
from fuseline.nn._layers import Embedding, Flatten, Linear, Sequential
from fuseline.nn._losses import binary_cross_entropy_with_logits, cross_entropy, huber_loss, l1_loss, mse_loss
from fuseline.nn._module import Module
from fuseline.nn._norms import BatchNorm, LayerNorm, RMSNorm
from fuseline.nn._pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from fuseline.nn._recurrent import GRU, LSTM, GRUCell, LSTMCell
from fuseline.nn._resampling import Upsample, interpolate
from fuseline.nn._training import batches, fit
from fuseline.nn._transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = [
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "KeyValueCache",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Upsample",
    "attention",
    "batches",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "elu",
    "fit",
    "gelu",
    "huber_loss",
    "interpolate",
    "l1_loss",
    "leaky_relu",
    "load",
    "log_softmax",
    "mse_loss",
    "read_weights",
    "relu",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]  # fmt: skip
