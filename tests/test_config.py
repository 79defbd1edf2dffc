import dataclasses
import pickle
import threading
from pathlib import Path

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


@pytest.fixture
def from_file(monkeypatch, tmp_path):
    def from_file(text):
        (file := tmp_path / "settings.toml").write_bytes(text.encode())
        with monkeypatch.context() as patch:
            patch.setenv("FUSELINE_CONFIG", str(file))
            return fl.Config()

    monkeypatch.delenv("FUSELINE_CACHE_DIR")
    return from_file


OVERSIZED = {
    "length": ("#" * (1 << 20) + "\n", "1,048,576 characters"),
    "arrays": ("defines = " + "[" * 5000 + "]" * 5000, "32 levels"),
    "tables": ("defines = " + "{a = " * 5000 + "1" + "}" * 5000, "32 levels"),
    "dotted key": ("a." * 100_000 + "a = 1", "32 levels"),
    "quoted header": ("[" + '"a".' * 100_000 + "a]", "32 levels"),
    "number": ("alignment = 0x" + "f" * 100_000, "2,048 characters"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_an_oversized_file_is_refused(from_file, case):
    text, limit = OVERSIZED[case]
    with pytest.raises(fl.ConfigError, match=rf"settings\.toml.*limit of {limit}"):
        from_file(text)


def test_deeply_nested_overrides_are_refused():
    with pytest.raises(fl.ConfigError, match="vendor_overrides"):
        fl.OpenCLConfig(vendor_overrides="[" * 5000)


def test_brackets_in_strings_and_comments_are_not_nesting(from_file):
    deep = "[{." * 50
    quotes = {"A": '"', "B": "'", "C": '"' * 3, "D": "'" * 3}
    lines = [f"{name} = {quote}{deep}{quote} # {deep}'" for name, quote in quotes.items()]
    assert from_file("\n".join(["[defines]", *lines])).defines == dict.fromkeys(quotes, deep)


def test_a_file_with_a_byte_order_mark_and_crlf_is_the_same(from_file):
    text = "# Größe\ncache_dir = '/tmp/größe'\ndefines = '''\nA=1,\nB=2\n'''\n[cuda]\ngraphs = false\n"
    assert from_file("\ufeff" + text.replace("\n", "\r\n")) == from_file(text)
    assert from_file(text).defines == {"A": "1", "B": "2"}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        *[
            (text, {"A": "2", "DP": "1"})
            for text in ("A=2 DP", "A=2,DP", "DP, A=2,", "A=2; DP=1", "-DA=2 -D DP", "A = 2, DP")
        ],
        ("V=1,2,3 E= F=f(a,g(b),c),T=P<a,b>", {"V": "1,2,3", "E": "", "F": "f(a,g(b),c)", "T": "P<a,b>"}),
        ('T="long int" L="a,b" S=x;', {"T": "long int", "L": "a,b", "S": "x;"}),
        ("None", {}),
    ],
)
def test_defines_as_text(from_file, monkeypatch, text, wanted):
    assert fl.Config(defines=text).defines == from_file(f"defines = '{text}'").defines == wanted
    monkeypatch.setenv("FUSELINE_DEFINES", text)
    assert fl.Config().defines == wanted


def test_defines_as_a_list_or_a_table(from_file):
    given, wanted = ["DP", "-DN=4", "T=long int", ["P", 2]], {"DP": "1", "N": "4", "T": "long int", "P": "2"}
    assert fl.Config(defines=given).defines == from_file(f"defines = {given}").defines == wanted
    assert fl.Config(defines={"A": xp.True_, "B": "True", "C": None}).defines == {"A": "1", "B": "True", "C": ""}


@pytest.mark.parametrize("given", [["A=1,B=2"], ["A B"], "A=(1 + 2)", "A='1", "4", {"T": float}, {"A": b"1"}, 4, [4]])
def test_defines_that_are_not_clear_are_refused(given):
    with pytest.raises(fl.ConfigError, match="defines"):
        fl.Config(defines=given)


@pytest.mark.parametrize("text", ["$PLACE/k", "${PLACE}/k", "%PLACE%/k", "~/k", ' "$PLACE/k" '])
def test_variables_in_a_folder_are_expanded(from_file, monkeypatch, tmp_path, text):
    for name in ("PLACE", "HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert fl.Config(cache_dir=text).cache_dir == from_file(f"cache_dir = '{text}'").cache_dir == tmp_path / "k"
    assert fl.Config(include_dirs=[text]).include_dirs == (tmp_path / "k",)
    assert fl.Config(cache_dir=tmp_path / "$PLACE").cache_dir == tmp_path / "$PLACE"
    assert fl.Config(cache_dir=Path("$PLACE")).cache_dir == tmp_path
    monkeypatch.setenv("FUSELINE_CACHE_DIR", text)
    assert fl.Config().cache_dir == tmp_path / "k"


@pytest.mark.parametrize(("text", "why"), [("$NOT_SET/k", r"uses \$NOT_SET"), ("off", "the switch is disk_cache")])
def test_a_cache_folder_that_names_none_is_refused_but_its_file_opens(from_file, text, why):
    with pytest.raises(fl.ConfigError, match=why):
        fl.Config(cache_dir=text)
    with pytest.warns(UserWarning, match=why):
        assert from_file(f"cache_dir = '{text}'\nfusion = false") == fl.Config(fusion=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["HOME", "PATH", "VERSION", "ROOT", "SERVICE_HOST", "PORT", "CUDA_HOME", "DATA_DIR"])
def test_an_unrelated_variable_is_ignored(monkeypatch, name):
    wanted = fl.Config()
    monkeypatch.setenv(f"FUSELINE_{name}", "/opt")
    assert fl.Config() == wanted


@pytest.mark.parametrize(
    ("name", "meant"), [("DEVCIE", "DEVICE"), ("CACHE", "CACHE_DIR"), ("CUDA_GRAPH", "CUDA_GRAPHS"), ("CONF", "CONFIG")]
)
def test_a_mistyped_variable_gets_a_warning(monkeypatch, name, meant):
    wanted = fl.Config()
    monkeypatch.setenv(f"FUSELINE_{name}", "0")
    with pytest.warns(UserWarning, match=rf"FUSELINE_{name} is no setting.*did you mean FUSELINE_{meant}\?"):
        assert fl.Config() == wanted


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
