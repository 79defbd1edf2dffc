"""The set-up of a benchmark whose one peer is CuPy, or on the CPU NumPy."""

import argparse

import numpy as np

import fuseline as fl


def wait_for_ours(arrays):
    fl.evaluate(arrays)
    fl.synchronize()


def set_up(description):
    """Reads --scale and selects the device. Returns whether that is a GPU, the peer, and a wait for the peer."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="cpu")
    gpu = parser.parse_args().scale == "gpu"
    if gpu:
        import cupy as peer
    else:
        peer = np
    fl.configure(device="cuda" if gpu else "cpu", host_fallback="raise")
    return gpu, peer, (lambda arrays: peer.cuda.Device().synchronize()) if gpu else (lambda arrays: None)
