import asyncio
import copy
import csv
import dataclasses
import json
import logging
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.accelerator import Accelerator
from fuseline.backends.descriptions import nvidia_generation

from support import DTYPES, assert_same, backend, counted, run_python, sample


@pytest.mark.every_platform
def test_it_opens_closes_and_opens_again(device):
    name = fl.get_config().device
    fl.configure(device="cpu")
    with Accelerator(name) as first:
        x = xp.array(sample(100)) + 1
        with Accelerator(first.info) as same:
            assert same is first and x.device == first.info
        stream, event, graphs = first.stream(), first.record(), first.graphs
    uses = [first.synchronize, first.stream, first.record, first.__enter__, lambda: first.allocate(1), event.query]
    uses += [lambda: first.info, lambda: first.graphs, lambda: list(graphs), stream.synchronize, stream.__enter__]
    for use in uses:
        with pytest.raises(fl.DeviceError, match="is closed"):
            use()
    assert fl.get_config().device == "cpu"
    with Accelerator(name) as second:
        first.close()
        assert second is not first and x.device == second.info
        assert_same(x + 1, sample(100) + 2)


@pytest.mark.parametrize("index", [0, np.int64(0)])
def test_an_integer_is_an_index_on_the_platform_of_the_settings(index):
    fl.configure(device="cpu")
    with Accelerator(index) as by_index, Accelerator("cpu:0") as by_name:
        assert by_index is by_name


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [(7, fl.DeviceError, "no device cpu:7"), (-1, ValueError, "0 or more"), (False, fl.ConfigError, "False")],
)
def test_an_integer_that_is_no_device_is_refused(index, error, message):
    fl.configure(device="cpu")
    with pytest.raises(error, match=message):
        Accelerator(index)


def test_it_is_available_until_it_is_lost_or_closed(accelerator, monkeypatch):
    assert (accelerator.available, accelerator.closed) == (True, False)
    with monkeypatch.context() as patch:
        patch.setattr(backend(), "loss", lambda: fl.DeviceLostError("it fell off the bus"))
        assert (accelerator.available, accelerator.closed) == (False, False)
    accelerator.close()
    assert (accelerator.available, accelerator.closed) == (False, True)


@pytest.mark.parametrize("given", [None, "a_program"])
def test_its_logger_hears_it_open_reset_and_close(caplog, given):
    name = given or "fuseline.accelerator.cpu:0"
    Accelerator("cpu").close()
    with caplog.at_level(logging.INFO, name), Accelerator("cpu", logger=given and logging.getLogger(given)) as opened:
        assert opened.logger.name == name
        opened.reset()
    heard = [record.getMessage().split()[0] for record in caplog.records if record.name == name]
    assert heard[-3:] == ["opened", "reset", "closed"]


def test_a_name_is_no_logger():
    with pytest.raises(TypeError, match="getLogger"):
        Accelerator("cpu", logger="mine")


def test_sensors_profile_and_metrics_have_twins_for_asyncio(accelerator):
    fl.configure(profiling=True)
    fl.evaluate(xp.array(sample(10_000)) + 1)
    accelerator.synchronize()
    assert asyncio.run(accelerator.sensors_async()).lost is None
    assert asyncio.run(accelerator.profile_async()).transfers == accelerator.profile().transfers
    assert asyncio.run(accelerator.metrics_async())["used_bytes"] == accelerator.metrics()["used_bytes"]
    accelerator.close()
    for twin in (accelerator.sensors_async, accelerator.profile_async, accelerator.metrics_async):
        with pytest.raises(fl.DeviceError, match="is closed"):
            asyncio.run(twin())


def test_a_block_does_not_close_what_another_part_of_the_program_holds(accelerator):
    with Accelerator():
        pass
    assert copy.copy(accelerator) is accelerator
    accelerator.synchronize()


def test_closing_gives_back_idle_memory_and_reports_a_late_error(accelerator, one_graph):
    fl.evaluate(xp.ones(50_000) + 1)
    pool, _kept = accelerator._lease.device().residency.pool, xp.arange(100)[xp.arange(100) + 1]
    with pytest.raises(IndexError):
        accelerator.close()
    assert "closed" in repr(accelerator) and not pool.idle


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [("cpu:7", fl.DeviceError, "no device cpu:7; this platform has cpu:0"), ("gpu", ValueError, "one of .*cuda")],
)
def test_a_bad_name_is_refused_with_its_cause(name, error, cause):
    with pytest.raises(error, match=cause):
        Accelerator(name)


def test_a_missing_platform_says_what_is_missing():
    missing = next(name for name in ("metal", "d3d12") if name not in {info.platform for info in fl.devices(all=True)})
    with pytest.raises(fl.DeviceError, match=f"there is no {missing} device. It "):
        Accelerator(missing)


def test_importing_it_does_not_import_asyncio():
    run_python(code="import sys, fuseline.accelerator; assert 'asyncio' not in sys.modules")


@pytest.mark.every_platform
def test_info_is_the_listed_device_with_its_free_memory(accelerator, device):
    info = accelerator.info
    assert len({info, backend().info, dataclasses.replace(info, free_memory=1)}) == 1
    assert json.dumps(dataclasses.asdict(info))
    if device != "emulated":
        assert info in fl.devices(all=True) and {"float32", "int32"} <= set(info.dtypes) <= {d.name for d in DTYPES}
        assert 0 < info.free_memory <= info.total_memory if device in ("cpu", "cuda", "hip") else not info.free_memory
        with counted() as grown:
            fl.evaluate(xp.array(sample(10, "f8")) * 3)
        assert ("float64" in info.dtypes) == (not grown["host_fallbacks"])


@pytest.mark.parametrize(
    ("capability", "architecture", "cores"),
    [
        *[((5, 2), "Maxwell", 128), ((6, 0), "Pascal", 64), ((6, 1), "Pascal", 128), ((7, 2), "Volta", 64)],
        *[((7, 5), "Turing", 64), ((8, 0), "Ampere", 64), ((8, 7), "Ampere", 128), ((8, 9), "Ada Lovelace", 128)],
        *[((9, 0), "Hopper", 128), ((10, 3), "Blackwell", 128), ((12, 0), "Blackwell", 128), ((14, 0), None, None)],
    ],
)
def test_nvidias_generations(capability, architecture, cores):
    found = nvidia_generation(capability, 1)
    assert (found.get("architecture"), found.get("estimated_cores")) == (architecture, cores)


def test_every_field_is_documented():
    text = (Path(__file__).parents[2] / "docs/accelerator.md").read_text("utf-8")
    assert [field.name for field in dataclasses.fields(fl.DeviceInfo) if f"`{field.name}`" not in text] == []


def nvidia_smi(*arguments):
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True).stdout


def smi_row(bus_id):
    fields = "name pci.bus_id compute_cap memory.total memory.free memory.reserved ecc.mode.current clocks.max.memory"
    names = [*fields.split(), "mig.mode.current"]
    table = nvidia_smi(f"--query-gpu={','.join(names)}", "--format=csv,noheader,nounits").splitlines()
    rows = [dict(zip(names, row, strict=True)) for row in csv.reader(table, skipinitialspace=True)]
    (row,) = [row for row in rows if row["pci.bus_id"].lower().endswith(bus_id)]
    return row


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs nvidia-smi")
def test_info_agrees_with_nvidia_smi(accelerator):
    info, mib = accelerator.info, 1 << 20
    if info.vendor != "NVIDIA" or info.bus_id is None:
        pytest.skip("needs an NVIDIA card whose place on the bus is known")
    row = smi_row(info.bus_id)
    if row["mig.mode.current"] == "Enabled":
        pytest.skip("nvidia-smi describes the whole card, and this is a part of it")
    assert info.name == row["name"]
    assert info.total_memory == pytest.approx(int(row["memory.total"]) * mib, rel=0.06)
    if info.platform in ("cuda", "opencl"):
        assert "{}.{}".format(*info.compute_capability) == row["compute_cap"]
        assert (info.ecc, info.warp_size) == (row["ecc.mode.current"] == "Enabled", 32)
        assert info.architecture.split()[0] in nvidia_smi("-q", "-i", row["pci.bus_id"])
    if info.platform == "cuda":
        usable = (int(row["memory.total"]) - int(row["memory.reserved"])) * mib
        assert info.total_memory == pytest.approx(usable, rel=0.01)
        assert info.free_memory == pytest.approx(int(row["memory.free"]) * mib, abs=usable / 20)
        bits = info.bandwidth * 8 / (2e6 * int(row["clocks.max.memory"]))
        assert bits == pytest.approx(round(bits / 32) * 32, rel=0.002)  # the width of a bus
