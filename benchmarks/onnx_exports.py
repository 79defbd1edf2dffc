"""Five well-known models as ONNX files, with their PyTorch modules and inputs.

With `pretrained`, the weights come from the Hugging Face hub, and MiniLM's file is the hub's own. Without it they are
random, so nothing is downloaded.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers


def tokens(names):
    def inputs(random, batch, length=128):
        mask = (np.arange(length) < random.integers(length // 2, length + 1, (batch, 1))).astype(np.int64)
        arrays = {"input_ids": random.integers(1000, 30000, mask.shape) * mask, "attention_mask": mask}
        return {name: arrays.get(name, np.zeros_like(mask)) for name in names}

    return inputs


def normal(name, *shape):
    return lambda random, batch: {name: random.standard_normal((batch, *shape), np.float32)}


class Source(NamedTuple):
    repository: str
    kind: str  # a class of transformers
    options: dict  # how the repository's configuration differs from that class's default
    inputs: Callable
    axes: dict  # the dynamic ones
    hub_file: tuple = ()


TEXT, BATCH = {0: "batch", 1: "length"}, {0: "batch"}
IMAGES = normal("pixel_values", 3, 224, 224)
SOURCES = {
    "minilm": Source(
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
        tokens(["input_ids", "attention_mask", "token_type_ids"]),
        TEXT,
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "distilbert": Source(
        "distilbert/distilbert-base-uncased", "DistilBertModel", {}, tokens(["input_ids", "attention_mask"]), TEXT
    ),
    "resnet50": Source("microsoft/resnet-50", "ResNetForImageClassification", {"num_labels": 1000}, IMAGES, BATCH),
    "vit": Source("google/vit-base-patch16-224", "ViTForImageClassification", {"num_labels": 1000}, IMAGES, BATCH),
    "whisper": Source("openai/whisper-tiny", "WhisperModel", {}, normal("input_features", 80, 3000), BATCH),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def torch_module(name, pretrained):
    source = SOURCES[name]
    kind = getattr(transformers, source.kind)
    torch.manual_seed(0)
    model = kind.from_pretrained(source.repository) if pretrained else kind(kind.config_class(**source.options))
    names = list(source.inputs(np.random.default_rng(0), 1))
    return FirstOutput(model.get_encoder() if name == "whisper" else model, names).float().eval()


def onnx_file(name, folder, pretrained, dynamo=True):
    """It is exported into the folder unless it is there already."""
    source, path = SOURCES[name], Path(folder, f"{name}.onnx")
    if pretrained and source.hub_file:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*source.hub_file))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        example = source.inputs(np.random.default_rng(0), 2)
        shapes = {"dynamic_shapes": ((source.axes,) * len(example),)}
        axes = {"dynamic_axes": dict.fromkeys([*example, "output"], source.axes)}
        torch.onnx.export(
            torch_module(name, pretrained),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=["output"],
            dynamo=dynamo,
            verbose=False,
            **(shapes if dynamo else axes),
        )
    return path
