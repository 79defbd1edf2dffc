#!/usr/bin/env python3
"""Run ONNX's own backend node tests through `fuseline.onnx`, with ONNX's tolerances. It needs the extra `onnx`.

    python scripts/onnx_suite.py                           every test, on the default device
    python scripts/onnx_suite.py --device cuda --jobs 16   on this device, in so many processes
    python scripts/onnx_suite.py resize lstm               the tests whose name contains an argument
    python scripts/onnx_suite.py --quick                   one test of each operator

Every input goes through generated kernels (`min_gpu_elements=0`). Each model is called twice, so that a replay is
checked too, and must leave its inputs alone. A test passes "with no fallback" if it passes under
`host_fallback="raise"` and has no input or output of a dtype that only the host has.

It succeeds if the tests that onnx_failures/ lists for this release of onnx fail, and no others. A listed test that did
not run is ignored.
"""

import argparse
import collections
import concurrent.futures
import copy
import multiprocessing
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import fuseline as fl
import fuseline.onnx
from fuseline.graph.ops import dtypes

from expected_failures import read_expected, report_surprises

EXPECTED = Path(__file__).with_name("onnx_failures")


def real(value):
    if isinstance(value, list | tuple):
        return list(map(real, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None else np.array(value)


def tensors(value):
    return [x for item in value for x in tensors(item)] if isinstance(value, list) else [value] * (value is not None)


def compare(got, wanted, case):
    """ONNX's own comparison takes no sequence of tensors as such, and no missing value."""
    if isinstance(wanted, list):
        assert isinstance(got, list) and len(got) == len(wanted), f"{len(wanted)} values were expected"
        for pair in zip(got, wanted, strict=True):
            compare(*pair, case)
    elif wanted is None:
        assert got is None, "no value was expected"
    else:
        Runner.assert_similar_outputs([wanted], [got], case.rtol, case.atol)


def check(case):
    model = fuseline.onnx.load(case.model)
    for inputs, outputs in real(case.data_sets):
        given = copy.deepcopy(inputs)
        for _ in range(2):
            got = model(*given)
            compare(real(got if isinstance(got, tuple) else [got]), outputs, case)
        for after, before in zip(tensors(given), tensors(inputs), strict=True):
            assert after.dtype == object or after.tobytes() == before.tobytes(), "an input was written to"


def outcome(case):
    """It is "kernels", "fallback" or "failed", with the error."""
    try:
        try:
            fl.configure(host_fallback="raise")
            check(case)
        except fl.HostFallbackError as error:
            fl.configure(host_fallback="allow")
            check(case)
            return "fallback", str(error)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        told = " ".join("".join(traceback.format_exception_only(error)).split())
        return "failed", f"{Path(place.filename).name}:{place.lineno}: {told}"
    return "kernels" if all(dtypes.supported(x.dtype) for x in tensors(real(case.data_sets))) else "fallback", ""


def start(device):
    warnings.simplefilter("ignore")
    fl.configure(min_gpu_elements=0, **{"device": device} if device else {})


def outcomes_of(cases, device, jobs):
    if jobs == 1:
        start(device)
        yield from map(outcome, cases)
        return
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), start, [device]) as pool:
        yield from pool.map(outcome, cases, chunksize=8)  # Neighbours share kernels.


def one_of_each(cases):
    """The middle one, since the first and the last tend to be special. A function's body is not an operator."""
    by_operator = collections.defaultdict(list)
    for case in cases:
        if "_expanded" not in case.name:
            by_operator[case.model.graph.node[-1].op_type].append(case)
    return [group[len(group) // 2] for group in by_operator.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the names of the tests to run")
    parser.add_argument("--device", help="as the setting takes it, such as cpu, cuda or opencl:0")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run tests")
    parser.add_argument("--quick", action="store_true", help="run one test of each operator")
    parser.add_argument("--fallbacks", action="store_true", help="also name the tests that need a fallback")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if any(part in case.name for part in options.names)]
    if not cases or options.jobs < 1:
        parser.error("there must be a test to run, and a process to run it")
    cases, results = one_of_each(cases) if options.quick else cases, {}
    for case, (result, detail) in zip(cases, outcomes_of(cases, options.device, options.jobs), strict=True):
        results[case.name] = result
        if result == "failed" or (result == "fallback" and options.fallbacks):
            print(f"{result} {case.name}: {detail[:400]}", flush=True)
    verdicts = {name: "failed" if result == "failed" else "passed" for name, result in results.items()}
    lists = [EXPECTED / "always.txt", *EXPECTED.glob(f"onnx{onnx.__version__.rpartition('.')[0]}.txt")]
    reasons = collections.ChainMap(*map(read_expected, lists))
    wrong, counts = report_surprises(verdicts, reasons), collections.Counter(results.values())
    total, passed = len(results), len(results) - counts["failed"]
    print(f"onnx {onnx.__version__}: {passed} of {total} passed ({passed / total:.1%}), ", end="")
    print(f"{counts['kernels']} with no fallback ({counts['kernels'] / total:.1%})")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
