import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import fuseline as fl
from fuseline.onnx import ModelError, TensorSpec, describe, load

from support import assert_same, run_python, sample
from support.onnx_models import loaded, proto

ADD = "g (float[n, 40] x) => (float[n, 40] y) { y = Add(x, w) }"
X, W = sample((2, 40)), sample(40, seed=1)
IMPORTS = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def saved_apart(folder, model=None, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"location": "model.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model or proto(ADD, w=W), folder / name, save_as_external_data=True, **options)
    return folder / name


def with_entries(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def test_importing_fuseline_does_not_import_onnx():
    run_python(code="import sys, fuseline as fl; fl.nn; assert 'onnx' not in sys.modules; fl.onnx.load")


def test_a_model_comes_from_a_path_bytes_or_a_proto(tmp_path):
    onnx.save(model := proto(ADD, w=W), path := tmp_path / "a.onnx")
    for source in (path, str(path), path.read_bytes(), model):
        assert_same(load(source)(X), X + W)
    assert model == proto(ADD, w=W)
    with pytest.raises(TypeError, match="not a int"):
        load(3)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "b.onnx")


def test_a_model_needs_no_name_and_no_ranks():
    model = proto("g (float[] x) => (float[] y) { y = Add(x, x) }")
    model.graph.name = ""
    assert describe(model) == ((TensorSpec("x", np.float32, None),), (TensorSpec("y", np.float32, None),))
    assert_same(load(model)(X), X + X)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (proto(ADD, w=W).SerializeToString()[:-60], "is truncated"),
        (b"<html>Not found</html>", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (proto(ADD).SerializeToString(), "input 'w'"),
        (proto(ADD.replace("Add", "Addd"), w=W).SerializeToString(), "Addd"),
    ],
    ids=["empty", "truncated", "page", "pointer", "undefined", "operator"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, contents, cause):
    (path := tmp_path / "bad.onnx").write_bytes(contents)
    for read in (load, describe):
        with pytest.raises(ModelError, match=rf"(?s)bad\.onnx.*{cause}"):
            read(path)


def test_an_unknown_opset_is_refused():
    with pytest.raises(ModelError, match="opset 999"):
        loaded(ADD, 999, w=W)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        load(tmp_path)


def test_damaged_bytes_load_or_raise_a_model_error():
    text = "g (float[2] x) => (float[2] y) { k = Constant <value_float = 2.0> () t = Mul(x, k) y = Add(t, w) }"
    whole, refused = proto(text, w=sample(2)).SerializeToString(), 0
    for place in range(len(whole)):
        for byte in (0, 0x7F, 0xC3):
            try:
                load(whole[:place] + bytes([byte]) + whole[place + 1 :])
            except ModelError:
                refused += 1
    assert refused > len(whole)


def test_external_data_is_read_wherever_a_tensor_is(tmp_path):
    model = proto("""g (float[n, 40] x) => (float[n, 40] y) <bool c = {1}> {
        y = If <then_branch = a () => (float[n, 40] t) {
                    k = Constant <value = float {0}> () u = Add(x, w) t = Add(u, k) },
                else_branch = b () => (float[n, 40] t) { t = Identity(x) }> (c) }""")
    body = model.graph.node[0].attribute[0].g
    body.initializer.append(numpy_helper.from_array(W, "w"))
    body.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(X))
    assert_same(load(path := saved_apart(tmp_path, model))(X), X + W + X)
    with pytest.raises(ModelError, match="give the model's path"):
        load(path.read_bytes())
    (tmp_path / "model.data").unlink()
    assert [spec.name for spec in describe(path)[0]] == ["x"]


def test_the_reference_gets_an_attribute_that_is_external_data(tmp_path):
    model = proto("g (int64[2] x) => (int64[2] y) { y = ai.onnx.ml.LabelEncoder(x) }")
    model.opset_import[1].version = 4
    tables = {"keys_tensor": [1, 2], "values_tensor": [7, 9], "default_tensor": [0]}
    attributes = (helper.make_attribute(name, numpy_helper.from_array(np.int64(x))) for name, x in tables.items())
    model.graph.node[0].attribute.extend(attributes)
    assert_same(load(saved_apart(tmp_path, model))([2, 5]), np.int64([9, 0]))


def test_external_weights_are_not_all_held_twice(tmp_path):
    weights = {f"w{number}": np.ones(1 << 18, np.float32) for number in range(16)}
    text = f"g (float[1] x) => (float[?] y) {{ y = Concat <axis = 0> (x, {', '.join(weights)}) }}"
    path = saved_apart(tmp_path, proto(text, **weights))
    tracemalloc.start()
    try:
        with fl.settings(device="cpu"):
            model = load(path)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(model.weights) == 16
    assert peak - kept < 4 << 20


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_links_may_lead_into_the_folder_or_to_hugging_faces_blobs(tmp_path):
    def linked(name, **targets):
        (folder := tmp_path / "snapshots" / name).mkdir(parents=True)
        for suffix, target in targets.items():
            (folder / f"model.{suffix}").symlink_to(os.path.relpath(target, folder))
        return folder / "model.onnx"

    cached, other = saved_apart(tmp_path / "blobs", name="0a1b"), saved_apart(tmp_path / "other")
    data = (tmp_path / "blobs" / "model.data").rename(tmp_path / "blobs" / "2c3d")
    assert_same(load(linked("a", onnx=cached, data=data))(X), X + W)
    copy = linked("b", data=data)
    copy.write_bytes(cached.read_bytes())
    outside = tmp_path / "other" / "model.data"
    for path in (copy, linked("c", onnx=cached, data=outside), linked("d", onnx=other, data=outside)):
        with pytest.raises(ModelError, match=r"'model\.data' is outside the model's folder"):
            load(path)
    outside.symlink_to(outside.rename(tmp_path / "other" / "renamed"))
    assert_same(load(other)(X), X + W)


def test_external_data_that_is_outside_missing_or_short_is_refused(tmp_path):
    outside = saved_apart(tmp_path).with_name("model.data")
    faults = [({"location": "../model.data"}, "outside"), ({"location": outside}, "outside")]
    faults += [({"location": "a/../../model.data"}, "outside"), ({"location": "gone"}, "'gone' is missing")]
    faults += [({"offset": 8}, "too short"), ({"length": 8}, "too short"), ({"length": 1 << 60}, "too short")]
    for number, (entries, cause) in enumerate([*faults, ({"offset": -1}, "negative")]):
        with pytest.raises(ModelError, match=cause):
            load(with_entries(saved_apart(tmp_path / str(number)), **entries))


@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.INT4])
@pytest.mark.parametrize("dims", [[40], [1 << 20, 1 << 20], [1 << 40, 1 << 40], [-1]])
def test_a_tensor_with_less_data_than_its_shape_is_refused(tmp_path, kind, dims):
    model = proto(ADD)
    model.graph.initializer.append(TensorProto(name="w", dims=dims, data_type=kind, raw_data=bytes(8)))
    with pytest.raises(ModelError, match=r"\bw\b"):
        load(model)
    with pytest.raises(ModelError, match=r"\bw\b"):
        load(saved_apart(tmp_path, model))


def test_a_sparse_tensor_is_made_dense_unless_it_is_huge():
    def with_sparse(shape):
        model = proto(ADD)
        parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64([[0, 1], [1, 3]]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
        return model

    dense = np.zeros_like(X)
    dense[[0, 1], [1, 3]] = 5, 7
    assert_same(load(with_sparse([2, 40]))(X), X + dense)
    with pytest.raises(ModelError, match=r"'w'.*sparse with the shape"):
        load(with_sparse([1 << 20, 1 << 20]))


def nested(depth):
    model = proto("g (bool c, float[2] x) => (float[2] y0) { y0 = Identity(x) }")
    graph = model.graph
    for level in range(1, depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "c"
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.node.add(op_type="Identity", input=["x"], output=[graph.output.add(name=f"y{level}").name])
    return model


def test_bodies_nest_as_deeply_as_the_parser_allows():
    assert_same(load(nested(25))(True, x := sample(2)), x)
    with pytest.raises(ModelError, match="nested too deeply"):
        load(nested(500))


def test_functions_are_inlined_with_their_attributes_and_defaults():
    model = loaded(f"""g (float[2] x) => (float[2] y, float[2] z) {{
        y = local.Twice <by = 2.0> (x) z = local.Scale(x) }}
        {IMPORTS} Scale <by: float = 5.0> (a) => (b) {{ k = Constant <value_float: float = @by> () b = Mul(a, k) }}
        {IMPORTS} Twice <by> (a) => (b) {{ t = local.Scale <by: float = @by> (a) b = local.Scale(t) }}""")
    assert_same(model(x := sample(2)), (10 * x, 5 * x))


def test_a_default_that_the_inliner_would_lose_is_refused():
    with pytest.raises(ModelError, match="default of an attribute of 'Leak'"):
        loaded(f"""g (float[2] x) => (float[2] y) {{ y = local.Outer(x) }}
            {IMPORTS} Leak <by: float = 5.0> (a) => (b) {{ b = LeakyRelu <alpha: float = @by> (a) }}
            {IMPORTS} Outer <by> (a) => (b) {{ b = local.Leak <by: float = @by> (a) }}""")


def test_a_function_may_be_of_an_earlier_opset():
    function = IMPORTS.replace("21", "18") + "Twice (a) => (b) { b = Add(a, a) }"
    assert_same(loaded("g (float[2] x) => (float[2] y) { y = local.Twice(x) }" + function)(x := sample(2)), x + x)


@pytest.mark.parametrize(
    ("count", "body", "last", "cause"),
    [
        (2, "b = local.NEXT(a)", "local.F0", "calls itself"),
        (2000, "b = local.NEXT(a)", "Identity", "nested more than 100 deep"),
        (40, "t = local.NEXT(a) b = local.NEXT(t)", "Identity", "more than 1,000,000 nodes"),
    ],
)
def test_functions_that_never_end_are_refused(count, body, last, cause):
    bodies = [*(body.replace("NEXT", f"F{number + 1}") for number in range(count)), f"b = {last}(a)"]
    functions = [f"{IMPORTS} F{number} (a) => (b) {{ {each} }}" for number, each in enumerate(bodies)]
    with pytest.raises(ModelError, match=cause):
        loaded(" ".join(["g (float[2] x) => (float[2] y) { y = local.F0(x) }", *functions]))
