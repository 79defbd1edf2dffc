"""Continue a text with GPT-2, greedily. The weights come from the Hugging Face hub by name, or from a folder.

python examples/gpt2.py "The fastest way to" --model distilbert/distilgpt2 --tokens 40
"""

import argparse
import json
from pathlib import Path

import fuseline as fl
import fuseline.numpy as np
from fuseline import nn

# From the published names to ours. Those matrices are stored transposed.
RENAMED = {
    "attn.c_attn.weight": "attention.in_proj_weight",
    "attn.c_attn.bias": "attention.in_proj_bias",
    "attn.c_proj": "attention.out_proj",
    "mlp.c_fc": "up",
    "mlp.c_proj": "down",
}


class Block(nn.Module):
    def __init__(self, width, heads):
        self.ln_1, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, heads)
        self.ln_2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, cache=None):
        x = x + self.attention(self.ln_1(x), causal=True, cache=cache)
        return x + self.down(nn.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, vocabulary, positions, width, heads, layers):
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.h, self.ln_f = [Block(width, heads) for _ in range(layers)], nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.wte.weight

    def features(self, tokens, caches=None):
        places = np.arange(tokens.shape[1], dtype=np.int32)
        x = self.wte(tokens) + (self.wpe(places + caches[0].length) if caches else self.wpe.weight[: len(places)])
        for block, cache in zip(self.h, caches or [None] * len(self.h), strict=True):
            x = block(x, cache)
        return self.ln_f(x)

    def forward(self, tokens):
        return self.head(self.features(tokens))


def file_of(model, name):
    if Path(model).is_dir():
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def renamed(published):
    state = {}
    for key, tensor in published.items():
        key = key.removeprefix("transformer.").replace("lm_head", "head")
        for theirs, ours in RENAMED.items():
            if theirs in key:
                key, tensor = key.replace(theirs, ours), tensor.T
        if ".attn." not in key:  # What is left under that name is the causal mask.
            state[key] = tensor
    return state


def pretrained(name):
    config = json.loads(file_of(name, "config.json").read_text())
    model = GPT(*(config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")))
    model.load_state_dict(renamed(nn.read_weights(file_of(name, "model.safetensors"))))
    return model.eval()


@fl.jit
def next_token(model, tokens, caches, text):
    """It also writes the token to its place in the text."""
    token = model.head(model.features(tokens, caches)[:, -1:]).argmax(axis=-1).astype(np.int32)
    text[caches[0].length[None]] = token[0]
    return token


def generate(model, prompt, count):
    """The new tokens. After the prompt, every step replays one graph, and none waits for a token to be read."""
    caches = [block.attention.cache(1, len(prompt) + count) for block in model.h]
    tokens, text = np.array([prompt], np.int32), np.zeros(len(prompt) + count, np.int32)
    for _ in range(count):
        tokens = next_token(model, tokens, caches, text)
    return text[len(prompt) :].tolist()


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()
    try:
        tokenizer = Tokenizer.from_str(file_of(args.model, "tokenizer.json").read_text(encoding="utf-8"))
        model = pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{args.model} could not be loaded: {error}\n")
    prompt, room = tokenizer.encode(args.prompt).ids, len(model.wpe.weight)
    if not prompt or not 0 <= args.tokens <= room - len(prompt):
        parser.error(f"the prompt has {len(prompt)} tokens; it needs one, and the model has room for {room} in all")
    print(tokenizer.decode([*prompt, *generate(model, prompt, args.tokens)]))


if __name__ == "__main__":
    main()
