"""Layers, losses, weights on disk and a training loop. Names and layouts are PyTorch's."""

from fuseline.nn._activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus, tanh
from fuseline.nn._attention import KeyValueCache, MultiheadAttention, attention
from fuseline.nn._convolution import AvgPool2d, Conv2d, MaxPool2d
from fuseline.nn._dropout import Dropout
from fuseline.nn._files import load, read_weights, save
from fuseline.nn._layers import Embedding, Flatten, Linear, Sequential
from fuseline.nn._losses import binary_cross_entropy_with_logits, cross_entropy, huber_loss, l1_loss, mse_loss
from fuseline.nn._module import Module
from fuseline.nn._norms import BatchNorm, LayerNorm, RMSNorm
from fuseline.nn._training import batches, fit

__all__ = [
    "AvgPool2d", "BatchNorm", "Conv2d", "Dropout", "Embedding", "Flatten", "KeyValueCache", "LayerNorm", "Linear",
    "MaxPool2d", "Module", "MultiheadAttention", "RMSNorm", "Sequential", "attention", "batches",
    "binary_cross_entropy_with_logits", "cross_entropy", "elu", "fit", "gelu", "huber_loss", "l1_loss", "leaky_relu",
    "load", "log_softmax", "mse_loss", "read_weights", "relu", "save", "sigmoid", "silu", "softmax", "softplus", "tanh",
]  # fmt: skip
