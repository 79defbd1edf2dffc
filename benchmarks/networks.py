#!/usr/bin/env python3
"""Time training steps and inference beside PyTorch, with the same random weights.

    python benchmarks/networks.py --scale gpu

A figure is milliseconds a call with inputs on the device, after warm-up: the median of five batches. float32 uses no
TF32. The first calls' losses, tokens or logits are checked against the first system's. Every compiler's cache starts
empty, so give one case for a first call that shares no kernel. The cpu scale has smaller batches.

    eager      PyTorch, or transformers' `generate`
    captured   torch.compile with the fused optimiser, and the whole step in one CUDA graph; for training on a GPU
    fuseline   under fl.jit
    transient  the same with persistent_weights off
    on-cpu     the same on fuseline's CPU back end, in float32
"""

import argparse
import copy
import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn, optim

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
import gpt2
import resnet
import torch_models

RANDOM = np.random.default_rng(0)
OURS = {"fuseline": {}, "transient": {"persistent_weights": False}, "on-cpu": {"device": "cpu"}}
CHECKED = 5  # calls


def with_weights_of(ours, theirs):
    state = {name: torch.from_numpy(np.array(array)) for name, array in ours.state_dict().items()}
    assert not theirs.load_state_dict(state, strict=False).unexpected_keys
    return theirs


def arrays_of(model):
    return {name: np.array(array) for name, array in model.state_dict().items()}


def loaded(model, state):
    model.load_state_dict(state)
    return model


class Training:
    def __init__(self, build, theirs, batch, device, half=False):
        self.build, self.batch, self.device, self.half = build, batch, device, half
        self.state, self.theirs = arrays_of(first := build()), with_weights_of(first, theirs)
        self.tolerance = 2e-2 if half else 1e-3

    def fuseline(self):
        model, batch = loaded(self.build(), self.state), [xp.array(x) for x in self.batch]
        optimizer = optim.AdamW(model.compute_in(bfloat16 if self.half and fl.get_config().device != "cpu" else None))

        @fl.jit
        def step(inputs, labels):
            loss, gradients = fl.value_and_grad(lambda model: nn.cross_entropy(model(inputs), labels))(model)
            optimizer.step(gradients)
            return loss

        return lambda: step(*batch)

    def eager(self, wrap=lambda function: function, **options):
        model = copy.deepcopy(self.theirs).to(self.device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        inputs, labels = (torch.tensor(x, device=self.device) for x in self.batch)

        @wrap
        def forward():
            with torch.autocast(self.device, torch.bfloat16, self.half):
                return torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())

        def step():
            (loss := forward()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def captured(self):
        step = self.eager(torch.compile, fused=True, capturable=True)
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()

        def steps():
            side.wait_stream(torch.cuda.current_stream())
            for _ in range(3):  # A capture needs warm-up on another stream.
                with torch.cuda.stream(side):
                    loss = step()
                side.synchronize()
                yield loss
            with torch.cuda.graph(graph):
                loss = step()
            while True:
                graph.replay()
                yield loss

        return steps().__next__


def mlp_step(device):
    def build(nn, relu):
        return nn.Sequential(nn.Linear(784, 1024), relu, nn.Linear(1024, 1024), relu, nn.Linear(1024, 10))

    batch = RANDOM.standard_normal((256, 784), np.float32), RANDOM.integers(0, 10, 256)
    return Training(lambda: build(nn, nn.relu), build(torch.nn, torch.nn.ReLU()), batch, device)


def gpt_step(device):
    sizes, tokens = (256, 256, 384, 6, 6), RANDOM.integers(0, 256, (2, 64 if device == "cuda" else 2, 256))

    def build():
        model = gpt2.GPT(*sizes)
        for embedding in (model.wte, model.wpe):
            embedding.weight *= 0.02
        return model

    return Training(build, torch_models.GPT(*sizes), tokens, device, half=device == "cuda")


class Generation:
    tolerance = 0

    def __init__(self, device):
        from transformers import GPT2Config, GPT2LMHeadModel

        self.theirs, self.device = GPT2LMHeadModel(GPT2Config(initializer_range=0.05)).eval(), device
        self.prompt, self.count = RANDOM.integers(0, 50_000, 32).tolist(), 64 if device == "cuda" else 8

    def fuseline(self):
        state = gpt2.renamed({name: tensor.numpy() for name, tensor in self.theirs.state_dict().items()})
        model = loaded(gpt2.GPT(50257, 1024, 768, 12, 12), state).eval()
        return lambda: gpt2.generate(model, self.prompt, self.count)

    def eager(self):
        model, tokens = copy.deepcopy(self.theirs).to(self.device), torch.tensor([self.prompt], device=self.device)
        options = {"max_new_tokens": self.count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return lambda: model.generate(tokens, **options)[0, len(self.prompt) :]


class Classification:
    tolerance = 1e-4

    def __init__(self, device, count):
        self.device, self.images = device, RANDOM.standard_normal((count, 3, 224, 224), np.float32)
        self.state, self.theirs = arrays_of(first := resnet.ResNet18()), with_weights_of(first, torch_models.ResNet18())

    def fuseline(self):
        model, batch = loaded(resnet.ResNet18(), self.state).eval(), xp.array(self.images)
        run = fl.jit(lambda images: model(images))
        return lambda: run(batch)

    def eager(self):
        model = torch.inference_mode()(copy.deepcopy(self.theirs).to(self.device).eval())
        batch = torch.tensor(self.images, device=self.device)
        return lambda: model(batch)


CASES = {
    "mlp_step": mlp_step,
    "gpt_step": gpt_step,
    "gpt2_generation": Generation,
    "resnet_1": lambda device: Classification(device, 1),
    "resnet_64": lambda device: Classification(device, 64 if device == "cuda" else 4),
}


class Figures(NamedTuple):
    results: np.ndarray  # of the first calls
    first: float  # seconds
    later: float  # milliseconds
    memory: float  # MiB that the system's pool took from the driver


def measured(call, wait, to_host, memory):
    def timed(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait()
        return (time.perf_counter() - start) / calls, to_host(result)

    times, results = zip(*(timed(1) for _ in range(CHECKED)), strict=True)
    calls = max(min(int(0.1 / times[-1]), 200), 1)
    later = statistics.median(timed(calls)[0] for _ in range(5)) if times[-1] < 0.5 else statistics.median(times[1:])
    return Figures(np.array(results), times[0], 1e3 * later, memory() / 2**20)


def pooled():
    return (stats := fl.stats()).device_bytes + stats.pooled_bytes


def figures_of(case, system, device):
    gc.collect()
    fl.release_memory()
    if system in OURS:
        with fl.settings(**OURS[system]):
            before = pooled()
            return measured(case.fuseline(), fl.synchronize, np.asarray, lambda: pooled() - before)
    wait, memory = (torch.cuda.synchronize, torch.cuda.max_memory_reserved) if device == "cuda" else (int, int)
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return measured(getattr(case, system)(), wait, lambda tensor: tensor.cpu().numpy(), memory)


def main(description=__doc__, cases=CASES, systems="eager,captured,fuseline"):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--cases", default=",".join(cases))
    parser.add_argument("--systems", default=systems)
    args = parser.parse_args()
    device, caches = "cuda" if args.scale == "gpu" else "cpu", tempfile.TemporaryDirectory()
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches.name}/inductor", TRITON_CACHE_DIR=f"{caches.name}/triton")
    fl.configure(device=device, host_fallback="raise", cache_dir=f"{caches.name}/fuseline")
    torch.backends.cudnn.allow_tf32 = False
    np.random.seed(0)
    torch.manual_seed(0)

    print(f"{'':28}{'ms':>10}{'speed':>9}{'first call, s':>15}{'MiB':>8}")
    for name in args.cases.split(","):
        case, reference = cases[name](device), None
        for system in args.systems.split(","):
            if system == "captured" and not (device == "cuda" and isinstance(case, Training)):
                continue
            found = figures_of(case, system, device)
            reference = reference or found
            gap = abs(found.results - reference.results).max()
            assert gap <= case.tolerance * abs(reference.results).max(), (name, system, found, reference)
            memory = f"{found.memory:8.0f}" if found.memory else ""
            speed = reference.later / found.later
            print(f"{name:17}{system:11}{found.later:10.3f}{speed:8.2f}x{found.first:15.2f}{memory}", flush=True)


if __name__ == "__main__":
    main()
