"""Sentence embeddings from Xenova/all-MiniLM-L6-v2, which each worker gets from the Hugging Face hub by its name.

    fuseline serve examples/embed.py:embed
    python examples/embed_client.py

It needs the extras serve and examples.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fuseline.onnx
from fuseline.serving import tensors

NAME = "Xenova/all-MiniLM-L6-v2"
model = fuseline.onnx.load(hf_hub_download(NAME, "onnx/model.onnx"))
tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
tokenizer.enable_truncation(256)
tokenizer.enable_padding(pad_to_multiple_of=16)  # A few lengths serve all batches.


@tensors(inputs={"text": (str, ["batch"])}, outputs={"embedding": ("float32", ["batch", 384])}, batched=True)
def embed(text):
    """The mean of each text's hidden states, at unit length."""
    encodings = tokenizer.encode_batch(text)
    ids = np.array([each.ids for each in encodings], np.int64)
    mask = np.array([each.attention_mask for each in encodings], np.int64)
    hidden = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    total = (hidden * mask[..., None].astype(np.float32)).sum(1)
    return total / (total * total).sum(1, keepdims=True) ** 0.5
