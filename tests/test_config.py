import dataclasses
import pickle
import threading

import pytest

import fuseline as fl
import fuseline.numpy as xp

from support import counted, run_python


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("fusion", " Off ", False),
        ("fusion", "YES", True),
        ("disk_cache_limit", "512MiB", 512 << 20),
        ("disk_cache_limit", " 2 GB", 2 * 10**9),
        ("disk_cache_limit", "1.5 kib", 1536),
        ("max_pool_size", "None", None),
        ("min_gpu_elements", "65,536", 65536),
        ("min_gpu_elements", "0", 0),
        ("device", "CUDA : 1", "cuda:1"),
        ("usage_level", "Always-CPU", "always_cpu"),
    ],
)
def test_text_is_read_as_people_type_it(monkeypatch, name, text, value):
    assert getattr(fl.Config(**{name: text}), name) == value
    monkeypatch.setenv(f"FUSELINE_{name.upper()}", text)
    assert getattr(fl.Config(), name) == value


def test_code_wins_over_variables_which_win_over_the_file(monkeypatch, tmp_path):
    file = tmp_path / "settings.toml"
    file.write_bytes(b'\xef\xbb\xbfFusion = "no"\r\nkernel-cache-size = 5\r\nmin_gpu_elements = 6\r\n')
    monkeypatch.setenv("FUSELINE_CONFIG", str(file))
    monkeypatch.setenv("FUSELINE_KERNEL_CACHE_SIZE", "7")
    monkeypatch.setenv("FUSELINE_MIN_GPU_ELEMENTS", "8")
    config = fl.Config(min_gpu_elements=9)
    assert (config.fusion, config.kernel_cache_size, config.min_gpu_elements, config.memory_pool) == (False, 7, 9, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel_cache_size": 0}, "kernel_cache_size is 0, but must be a whole number, 1 or more"),
        ({"alignment": 48}, "power of two"),
        ({"memory_fraction": "120%"}, "at most 1"),
        ({"memory_limit": 5}, "1 MiB or more"),
        ({"compute_streams": 0}, "1 to 32"),
        ({"cuda": {"grahps": 0}}, "did you mean 'graphs'"),
        ({"min_gpu_elements": True}, "min_gpu_elements is True"),
        ({"min_gpu_elements": "1,5"}, "min_gpu_elements is '1,5'"),
        ({"disk_cache_limit": "3 parsecs"}, "512MiB"),
        ({"host_fallback": "never"}, "one of allow, warn, raise"),
        ({"device": "gpu"}, "cpu, cuda"),
        ({"cache_dir": 3}, "a folder's path"),
        ({"fusoin": False}, "did you mean 'fusion'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fl.configure(**settings)


@pytest.mark.parametrize(
    "content", [None, b"fusion = ", b"fusion = 7", b"[other]\na = 1", b"\xff\xfe", b"fusion=0\nFusion=1"]
)
def test_a_bad_file_is_named(monkeypatch, tmp_path, content):
    file = tmp_path / "settings.toml"
    if content is not None:
        file.write_bytes(content)
    monkeypatch.setenv("FUSELINE_CONFIG", str(file))
    with pytest.raises(fl.ConfigError, match=r"settings\.toml"):
        fl.Config()


def test_a_config_is_immutable_comparable_and_readable():
    config = fl.Config(fusion=False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.fusion = True
    assert config == fl.Config().replace(fusion="off") != fl.Config() and "fusion=False" in repr(config)


def test_settings_hold_for_one_thread_and_one_block():
    seen = []
    with fl.settings(fusion=False):
        thread = threading.Thread(target=lambda: seen.append(fl.get_config().fusion))
        thread.start()
        thread.join()
        seen.append(fl.get_config().fusion)
    assert [*seen, fl.get_config().fusion] == [True, False, True]


@pytest.mark.parametrize(("level", "least"), [("conservative", 65536), ("default", 4096), ("aggressive", 1024)])
def test_usage_level_sets_where_kernels_start(level, least):
    fl.configure(usage_level=level)
    fl.synchronize()
    for size, launches in ((least - 1, 0), (least, 1)):
        with counted() as grown:
            fl.evaluate(xp.array([1] * size) + 1)
        assert grown["launches"] == launches


def test_a_table_in_code_overrides_the_variables_field_by_field(monkeypatch):
    monkeypatch.setenv("FUSELINE_OPENCL_OPERATION_TIMEOUT", "10 min")
    monkeypatch.setenv("FUSELINE_OPENCL_MAX_QUEUES", "9")
    for config in (fl.Config(opencl=fl.OpenCLConfig(max_queues=4)), fl.Config().replace(opencl={"max_queues": 4})):
        assert (config.opencl.operation_timeout, config.opencl.max_queues) == (600, 4)


def test_opencl_options_keep_backslashes_and_a_given_default_counts():
    assert fl.OpenCLConfig(build_options=r'-I C:\cl\inc -D"A B"').build_options == ("-I", r"C:\cl\inc", "-DA B")
    assert fl.OpenCLConfig() == fl.OpenCLConfig(max_queues=16) != fl.OpenCLConfig(out_of_order=True)


def test_a_config_from_another_process_is_equal_and_hashes_alike():
    code = "import pickle, fuseline; print(pickle.dumps(fuseline.Config(defines='N=4', fusion=False)).hex())"
    assert {pickle.loads(bytes.fromhex(run_python(code=code).stdout))} == {fl.Config(defines={"N": 4}, fusion=False)}


def test_presets():
    development, fastest = fl.Config.development(fusion=False), fl.Config.high_performance()
    assert development.debug and development.profiling and not (development.disk_cache or development.fusion)
    assert (development.optimization_level, fastest.optimization_level) == (0, 3)
    assert not (fastest.validation or fastest.fast_math or development.fast_math) and fastest.initial_pool_size
