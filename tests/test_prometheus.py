import dataclasses
import http.client
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import fuseline as fl
import fuseline.numpy as xp
from fuseline import prometheus
from fuseline.profiling.figures import Bottleneck
from fuseline.profiling.profile import Profile
from fuseline.runtime.device import opened
from fuseline.runtime.log.records import lock

from support import backend, mock_nvml

library = mock_nvml.library


def parsed(text):
    return [sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples]


def scrape(devices=()):
    registry = CollectorRegistry()
    registry.register(prometheus.Collector(devices))
    return parsed(generate_latest(registry))


def test_a_scrape_has_every_counter_and_the_open_device(device):
    kept = xp.arange(1000) * 2
    fl.evaluate(kept)
    samples = scrape()
    plain = {sample.name: sample.value for sample in samples if not sample.labels}
    for name, value in dataclasses.asdict(fl.stats()).items():
        gauge = name in ("device_bytes", "pooled_bytes", "peak_device_bytes")
        assert plain[f"fuseline_{name}{'' if gauge else '_total'}"] == value
    assert str(backend().info) in [one.labels["device"] for one in samples if one.name == "fuseline_health_score"]


def test_no_two_series_are_alike_when_a_bottleneck_has_two_causes(device, monkeypatch):
    fl.evaluate(xp.arange(1000) * 2)
    causes = [Bottleneck("recompiling", verb, "", None) for verb in ("compiled", "planned")]
    monkeypatch.setattr(Profile, "bottlenecks", causes)
    series = [(sample.name, *sample.labels.items()) for sample in scrape()]
    assert len(set(series)) == len(series) and any(name == "fuseline_bottleneck" for name, *_ in series)


def test_a_watched_card_is_not_opened_and_its_name_stays_text(library):
    card, before = library.cards[0], set(opened)
    card.update({"temperature": 93, "gpu": 50, "ECC_SBE_VOL_TOTAL": 3})
    info = card.seen_as(index=77, name='a"} 1\nfuseline_fake{x="\\ \udcff')
    ours = [sample for sample in scrape([info, info]) if sample.labels.get("device") == "cuda:77"]
    assert set(opened) == before
    assert {sample.labels["name"] for sample in ours} == {info.name.replace("\udcff", "\\udcff")}
    assert [one.labels["status"] for one in ours if "status" in one.labels and one.value] == ["critical"]
    found = {sample.name.removeprefix("fuseline_sensor_"): sample.value for sample in ours}
    wanted = {"temperature_celsius": 93, "utilization_ratio": 0.5, "clock_hertz": 345e6, "ecc_corrected_total": 3}
    assert wanted.items() <= found.items() and "fan_ratio" not in found


def test_a_scrape_does_not_wait_for_the_runtime():
    with ThreadPoolExecutor(1) as pool, lock:
        samples = pool.submit(scrape).result(30)
    assert [one.value for one in samples if one.name == "fuseline_launches_total"] == [fl.stats().launches]


def test_the_endpoint_serves_on_loopback_until_it_is_closed():
    with prometheus.serve(0) as endpoint:
        assert endpoint.url == f"http://127.0.0.1:{endpoint.port}/metrics"
        connection = http.client.HTTPConnection("127.0.0.1", endpoint.port, timeout=30)
        connection.request("GET", "/metrics")
        assert "fuseline_launches_total" in [sample.name for sample in parsed(connection.getresponse().read())]
        connection.close()
        with pytest.raises(fl.FuselineError, match=f"cannot serve metrics on port {endpoint.port}"):
            prometheus.serve(endpoint.port)
    endpoint.close()
    assert not endpoint._thread.is_alive() and endpoint._server.fileno() == -1


@pytest.mark.parametrize("port", [-1, 65536, "80", True])
def test_a_bad_port_is_refused(port):
    with pytest.raises(ValueError, match="from 0 to 65535"):
        prometheus.serve(port)


@pytest.mark.parametrize("devices", ["cuda:0", ["cpu"], 0])
def test_devices_are_not_names(devices):
    with pytest.raises(TypeError, match=r"fuseline\.devices\(\)"):
        prometheus.Collector(devices)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_kernels_of_a_file_with_any_name(device):
    file, registry = 'a"}\n{b\udc80.py', CollectorRegistry()
    registry.register(prometheus.Collector())
    with fl.settings(profiling=True):
        exec(compile("for _ in range(300): fl.evaluate(a * a)", file, "exec"), {"fl": fl, "a": xp.ones(77) + 0})
        fl.synchronize()
    families = {family.name: family for family in text_string_to_metric_families(generate_latest(registry).decode())}
    times = [each for each in families["fuseline_kernel_seconds"].samples if each.labels["device"] == "cpu:100"]
    assert {each.labels["kernel"] for each in times} == {'map at a"}\n{b\\udc80.py:1'} and times[0].value > 0
    assert families["fuseline_kernel_seconds"].type == "summary"
    assert max(each.value for each in families["fuseline_work_kernels"].samples) >= 300
