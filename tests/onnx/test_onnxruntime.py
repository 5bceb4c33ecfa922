"""The same scripts on ONNX Runtime and on armlite.onnxruntime, and then what only armlite has to get right."""

import importlib
import json
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as theirs
import pytest

import armlite
from armlite import onnxruntime as ours
from armlite.onnxruntime import engine, environment, foresight
from armlite.planning.planner import Planner
from support.onnx.external import saved_with_external_data
from support.onnx.models import parsed
from support.tflite.judge import assert_same

CPU = "CPUExecutionProvider"
X, N = np.float32([[1, -2, 3], [-4, 5, -6]]), np.array(2, np.int64)
FEED = {"x": X, "n": N}


def described():
    model = parsed("""sample (float[batch, 3] x, int64 n, float[3] bias) => (float[batch, 3] y, int64[?] sizes)
        <float[3] bias = {1, 2, 3}> {
        scale = Cast<to = 1>(n)
        scaled = Mul(x, scale)
        y = Add(scaled, bias)
        sizes = Shape(x)
    }""")
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "maker", "org.example", "a", "b"
    model.model_version = 3
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"character": "a\nb", "@name": "mine"})
    return model.SerializeToString()


MODEL = described()
both = pytest.mark.parametrize("ort", [ours, theirs], ids=["ours", "theirs"])


def agree(script):
    assert_same(script(ours), script(theirs))


def state(ort):
    return importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


def ports(session):
    every = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(port.name, port.type, port.shape, str(port)) for port in some] for some in every]


def test_what_a_session_says_of_its_model():
    def script(ort):
        session = ort.InferenceSession(MODEL, providers=[(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
        session.get_inputs()[0].shape[0] = 1
        meta = session.get_modelmeta()
        texts = meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.graph_description
        providers = session.get_providers(), session.get_provider_options(), session._providers, ort.get_device()
        return [ports(session), texts, meta.version, sorted(meta.custom_metadata_map.items()), providers]

    agree(script)


def test_types_and_shapes_that_the_file_leaves_open():
    text = """g (bool[a] b, double[?, 2] d, float16[] h, uint8[n] u) => (bool[] c, double[rows, k] e, float16[] i,
        int64[1, found] v) { c = Identity(b) e = Neg(d) i = Identity(h) v = NonZero(u) }"""
    model = parsed(text)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, ["a"]))

    def script(ort):
        session = ort.InferenceSession(model.SerializeToString())
        return [ports(session), session.get_modelmeta().version]

    agree(script)


def test_the_state_of_a_saved_network_is_an_input_and_an_output(tmp_path):
    network = armlite.Network()
    x, total = network.input("x", X.shape), network.state("total", np.ones_like(X))
    network.update(total, y := network.apply(armlite.layers.Elementwise(op="add"), x, total))
    network.output(y, "y")
    armlite.save(network, tmp_path / "saved.onnx")

    def script(ort):
        session = ort.InferenceSession(tmp_path / "saved.onnx")
        feed = {port.name: X for port in session.get_inputs()}
        return [ports(session), session.run(None, feed), session.run(None, feed)]

    agree(script)


def test_runs():
    def script(ort):
        session = ort.InferenceSession(MODEL)
        values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
        return [
            session.run(None, FEED),
            session.run([], FEED),
            session.run(["sizes", "y"], {"n": N, "x": np.asfortranarray(np.tile(X, (3, 1)))}),
            session.run(output_names=("y",), input_feed={"x": X.astype(int).tolist(), "n": np.int64([4])}),
            session.run(["y"], FEED | {"bias": X[1]}, ort.RunOptions()),
            session.run(["y"], {"x": X[:0], "n": N}),
            session.run(["y"], values),
            [value.numpy() for value in session.run_with_ort_values(["y"], values)],
        ]

    agree(script)


def test_a_subclass_from_a_path_with_external_data(tmp_path):
    path = saved_with_external_data(tmp_path)

    def script(ort):
        class Mine(ort.InferenceSession):
            def __init__(self, path):
                super().__init__(path, providers=ort.get_available_providers())
                self._model = self._inputs = self._options = None

        options = ort.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        session, from_bytes = Mine(path), ort.InferenceSession(Path(path).read_bytes(), options)
        feed = {port.name: np.eye(*port.shape, dtype=np.float32) for port in session.get_inputs()}
        before = session.run(None, feed)
        session.set_providers([CPU])
        return [
            session._model_path,
            from_bytes._model_path,
            before,
            session.run(None, feed),
            from_bytes.run(None, feed),
        ]

    agree(script)


@both
@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda ort: ort.InferenceSession("absent.onnx"), "NoSuchFile"),
        (lambda ort: ort.InferenceSession(b"<html>Not found</html>"), "InvalidProtobuf"),
        (lambda ort: ort.InferenceSession(MODEL[:60]), "InvalidProtobuf"),
        (lambda ort: ort.InferenceSession(3), TypeError),
        (
            lambda ort: ort.InferenceSession(parsed("g (float x) => (float y) {y = my.F(x)}").SerializeToString()),
            "Fail",
        ),
        (lambda ort: ort.InferenceSession(MODEL, None, [CPU], [{}, {}], enable_fallback=0), ValueError),
        (lambda ort: ort.InferenceSession(MODEL).run(None, {"x": X}), ValueError),
        (lambda ort: ort.InferenceSession(MODEL).run("y", FEED), TypeError),
        (lambda ort: ort.InferenceSession(MODEL).run(["z"], FEED), "InvalidArgument"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, FEED | {"z": X}), "InvalidArgument"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, FEED | {"x": X.T}), "InvalidArgument"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, FEED | {"x": np.float64(X)}), "InvalidArgument"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, FEED | {"bias": X}), "InvalidArgument"),
        (lambda ort: ort.InferenceSession(MODEL).io_binding().bind_cpu_input("z", X), RuntimeError),
        (lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"), RuntimeError),
        (lambda ort: ort.SessionOptions().get_session_config_entry("absent"), RuntimeError),
    ],
)
def test_mistakes_raise_the_same_classes(ort, mistake, error):
    with pytest.raises(getattr(state(ort), error) if isinstance(error, str) else error) as raised:
        mistake(ort)
    assert isinstance(raised.value, armlite.ArmliteError) == (ort is ours)


def test_options_have_the_same_defaults_and_numbers():
    def script(ort):
        options, run_options = ort.SessionOptions(), ort.RunOptions()
        kinds = ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder
        seen = [sorted((name, int(value)) for name, value in kind.__members__.items()) for kind in kinds]
        for own, real in (options, theirs.SessionOptions()), (run_options, theirs.RunOptions()):
            values = [getattr(own, name) for name in dir(real) if name[0] != "_" and not callable(getattr(real, name))]
            seen.append([getattr(value, "name", value) for value in values])
            with pytest.raises(AttributeError):
                own.misspelt = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_mode, options.enable_cpu_mem_arena = ort.ExecutionMode.ORT_PARALLEL, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(MODEL, options)
        entry = session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning")
        return [seen, entry, session.run(None, FEED)]

    agree(script)


@pytest.mark.parametrize(("way", "key"), [("name", "batch"), ("denotation", "data_batch")])
def test_a_free_dimension_is_overridden(way, key):
    def script(ort):
        options = ort.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{way}")(key, 2)
        session = ort.InferenceSession(MODEL, options)
        with pytest.raises(state(ort).InvalidArgument):
            session.run(None, FEED | {"x": X[:1]})
        return [ports(session), session.run(None, FEED)]

    agree(script)


@both
def test_the_files_that_options_ask_for_are_written(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.profile_file_prefix = str(tmp_path / "next.onnx"), str(tmp_path / "trace")
    options.enable_profiling = True
    session = ort.InferenceSession(MODEL, options)
    wanted = session.run(None, FEED)
    assert_same(ort.InferenceSession(tmp_path / "next.onnx").run(None, FEED), wanted)
    assert [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())].count("model_run") == 1


@both
def test_terminate_ends_a_run_that_is_under_way(ort, monkeypatch):
    monkeypatch.setattr(armlite.limits, "loop_iterations", 1 << 62)
    model = parsed("""g (int64 n, float[2] x) => (float[2] y) {
        y = Loop<body = b (int64 i, bool go, float[2] a) => (bool on, float[2] z) {
            on = Identity(go)
            z = Sin(a)
        }>(n, , x)
    }""")
    session, options = ort.InferenceSession(model.SerializeToString()), ort.RunOptions()
    feed = {"n": N, "x": X[0, :2]}
    wanted = session.run(None, feed, options)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for turns in np.array(1 << 40), N:
        with pytest.raises(state(ort).Fail, match="terminate flag"):
            session.run(None, feed | {"n": turns}, options)
    options.terminate = False
    assert_same(session.run(None, feed, options), wanted)


def test_run_async():
    def script(ort):
        options, answers = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        session = ort.InferenceSession(MODEL, options)
        session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
        answer = answers.get(timeout=60)
        time.sleep(0.05)  # ONNX Runtime's thread must leave the callback before the session goes
        return answer

    agree(script)


def test_values_share_the_memory_of_their_arrays():
    def script(ort):
        array = X.copy()
        value, blank = ort.OrtValue.ortvalue_from_numpy(array), ort.OrtValue.ortvalue_from_shape_and_type([2], 7)
        value.update_inplace(X * 2)
        facts = "shape data_type element_type device_name tensor_size_in_bytes is_tensor has_value is_sparse_tensor"
        seen = [getattr(each, name)() for each in (value, blank) for name in facts.split()]
        return [seen, array, np.asarray(value), np.from_dlpack(value), value.data_ptr() == array.ctypes.data]

    agree(script)


def test_io_binding():
    def script(ort):
        session, x, y = ort.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("n", N)
        binding.bind_output("sizes")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        seen = []
        for _ in range(2):
            x += 1
            session.run_with_iobinding(binding)
            seen += [y.copy(), binding.copy_outputs_to_cpu(), [value.shape() for value in binding.get_outputs()]]
        binding.clear_binding_outputs()
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(x))
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y[:1]))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        return [seen, x, y]

    agree(script)


@both
def test_a_provider_that_is_not_there_is_skipped_with_a_warning(ort):
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not in available provider names"):
        assert ort.InferenceSession(MODEL, providers=["CUDAExecutionProvider", CPU]).get_providers() == [CPU]


def test_set_seed_makes_random_operators_repeat(monkeypatch):
    monkeypatch.setattr(environment.defaults, "seed", None)
    text = "g (float[2, 3] x) => (float[2, 3] a, float[2, 3] b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }"

    def draws(seed):
        ours.set_seed(seed)
        session = ours.InferenceSession(parsed(text).SerializeToString())
        return np.array([session.run(None, {"x": X}) for _ in range(2)])

    first = draws(1)
    assert np.array_equal(first, draws(1))
    assert np.unique([first, draws(2)]).size == 2 * first.size


def test_a_pipeline_warms_up_as_a_whole(monkeypatch):
    monkeypatch.setattr(foresight.Foresight, "sizes_change", False)
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: made.append(1) or plan(*given))
    model = parsed("g (float[n, 2, w] x) => (float[n, 2, w] y) { y = Neg(x) }").SerializeToString()
    first, second = ours.InferenceSession(model), ours.InferenceSession(model)

    def compiles(session, *shape):
        made.clear()
        x = np.random.default_rng(0).random(shape, np.float32)
        assert np.array_equal(session.run(None, {"x": x})[0], -x)
        return len(made)

    assert [compiles(first, 1, 2, 5), compiles(second, 1, 2, 9), compiles(second, 1, 2, 9)] == [1, 1, 0]
    assert [compiles(first, 1, 2, 7), compiles(second, 1, 2, 9)] == [1, 1]
    assert [compiles(second, 4, 2, 11), compiles(second, 1, 2, 3)] == [0, 0]


def test_threads_and_providers_reach_armlite(monkeypatch):
    calls = []
    monkeypatch.setattr(engine, "optimize", lambda *given: calls.append(given[1:]) or armlite.optimize(*given))
    options = ours.SessionOptions()
    options.intra_op_num_threads = 3
    session = ours.InferenceSession(MODEL, options, ["ref", CPU, "cpu"])
    assert session.get_providers() == ["ref", CPU]
    assert np.array_equal(session.run(["y"], FEED)[0], X * 2 + [1, 2, 3])
    assert {placed.backend for placed in session._sess.model.placement} == {"ref"}
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    ours.InferenceSession(MODEL, options, ["ref"])
    ours.InferenceSession(MODEL)
    assert calls[1:] == [(["ref"], 3, False, {}), (None, None, True, {})]
    with pytest.raises(state(ours).InvalidArgument, match="bad options for backend 'cpu'"):
        session.set_providers([("cpu", {"misspelt": 1})])
    assert session.get_providers() == ["ref", CPU]


@pytest.mark.parametrize(
    "change",
    [
        lambda options: options.add_session_config_entry("session.set_denormal_as_zero", "1"),
        lambda options: options.add_initializer("bias", ours.OrtValue.ortvalue_from_numpy(X[0])),
        lambda options: options.register_custom_ops_library("libmine.so"),
        lambda options: setattr(options, "optimized_model_filepath", "model.ort"),
    ],
)
def test_an_option_that_would_change_a_result_is_refused(change):
    options = ours.SessionOptions()
    with pytest.raises(state(ours).NotImplemented, match="armlite"):
        change(options)
        ours.InferenceSession(MODEL, options)


LIBRARY = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("onnxruntime")
import onnxruntime.capi.onnxruntime_pybind11_state as state
from onnxruntime.capi._pybind_state import InvalidArgument
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
import onnxruntime
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert InferenceSession is onnxruntime.InferenceSession and InvalidArgument is state.InvalidArgument
print(onnxruntime.__name__, InferenceSession("model.onnx").run(["y"], {"x": [[1, 1, 1]], "n": [2]})[0])
"""
HIDDEN = """
import importlib.machinery, importlib.metadata, importlib.util, sys
class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else super().find_spec(name, *rest)
    @staticmethod
    def find_distributions(context):
        return (d for d in importlib.metadata.MetadataPathFinder.find_distributions(context) if d.name != "onnxruntime")
sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
assert not importlib.util.find_spec("onnxruntime")
"""
INSTALL = "import armlite.onnxruntime\narmlite.onnxruntime.install()\narmlite.onnxruntime.install()\n"


@pytest.mark.parametrize(
    ("start", "module", "warning"),
    [
        ("import armlite.onnxruntime", "onnxruntime", ""),
        (f"import onnxruntime\n{INSTALL}from onnxruntime.datasets import get_example", "armlite.onnxruntime", ""),
        (f"import early\n{INSTALL}", "armlite.onnxruntime", "early already imported ONNX Runtime"),
        (HIDDEN + INSTALL, "armlite.onnxruntime", ""),
    ],
    ids=["not asked for", "imported before", "held by a library", "not installed"],
)
def test_install(start, module, warning, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    (tmp_path / "early.py").write_text("from onnxruntime import InferenceSession")
    done = subprocess.run([sys.executable, "-c", start + LIBRARY], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{module} [[3. 4. 5.]]\n", done.stderr
    assert warning in done.stderr and ("ArmliteWarning" in done.stderr) == bool(warning)
