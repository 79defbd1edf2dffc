#!/usr/bin/env python3
"""Time five ONNX models beside ONNX Runtime on the CPU, and beside PyTorch on a GPU.

    python benchmarks/onnx_models.py FOLDER [--device cuda]

The models are exported into the folder once. A figure is the median milliseconds of a call in float32, with no TF32 and
no fallback. Texts have 128 tokens. Inputs are on the device, and each call is waited for. The systems take turns, in
several rounds. Every output is checked against ONNX Runtime's on the CPU.

    eager      the PyTorch module that was exported
    compiled   the same under torch.compile(mode="reduce-overhead"), which uses CUDA graphs
"""

import argparse
import statistics
import time

import numpy as np
import onnxruntime
import torch

import fuseline as fl
import fuseline.numpy as xp
import fuseline.onnx

from onnx_exports import SOURCES, onnx_file, torch_module

TOLERANCE = 1e-4  # of the largest output
ROUNDS, ROUND_SECONDS = 3, 0.3


def ours(path, inputs):
    model, arrays = fuseline.onnx.load(path), {name: xp.array(x) for name, x in inputs.items()}

    def call():
        fl.evaluate(result := model(**arrays))
        fl.synchronize()
        return result

    return call


def onnx_runtime(path, inputs):
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = fl.get_config().cpu_threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def pytorch(module, inputs):
    tensors = [torch.tensor(x, device="cuda") for x in inputs.values()]

    @torch.inference_mode()
    def call():
        result = module(*tensors)
        torch.cuda.synchronize()
        return result

    return call


def error_of(result, wanted):
    values = np.asarray(result.cpu() if isinstance(result, torch.Tensor) else result)
    return np.abs(values - wanted).max() / np.abs(wanted).max()


def milliseconds(calls):
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(0.1)  # The last system's threads stop spinning.
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def systems(name, path, inputs, options):
    calls = {"fuseline": ours(path, inputs)}
    if options.device == "cuda" and not options.check:
        torch.compiler.reset()
        module = torch_module(name, not options.random_weights).cuda()
        calls["eager"] = pytorch(module, inputs)
        calls["compiled"] = pytorch(torch.compile(module, mode="reduce-overhead", dynamic=False), inputs)
    return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--check", action="store_true", help="compare the outputs, and time nothing")
    options = parser.parse_args()
    fl.configure(device=options.device, host_fallback="raise")
    torch.backends.cudnn.allow_tf32 = False
    for batch in options.batches:
        ratios = {}
        for name in options.models:
            path = onnx_file(name, options.folder, not options.random_weights)
            inputs = SOURCES[name].inputs(np.random.default_rng(0), batch)
            reference, calls = onnx_runtime(path, inputs), systems(name, path, inputs, options)
            wanted = reference()
            errors = {
                system: max(error_of(call(), wanted) for _ in range(1 if options.check else 3))
                for system, call in calls.items()
            }
            assert all(error < TOLERANCE for error in errors.values()), (name, errors)
            calls |= {"onnxruntime": reference} if options.device == "cpu" else {}
            times = {} if options.check else milliseconds(calls)
            for peer in times.keys() - {"fuseline"}:
                ratios.setdefault(peer, []).append(times[peer] / times["fuseline"])
            shown = "".join(f"  {system} {each:.3f}" for system, each in times.items())
            print(f"{name:10} batch {batch:2}  error {errors['fuseline']:.0e}{shown}", flush=True)
        for peer, each in ratios.items():
            print(f"batch {batch}: {statistics.geometric_mean(each):.2f}x {peer} in the geometric mean")


if __name__ == "__main__":
    main()
