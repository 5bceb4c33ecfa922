"""The same scripts on LiteRT and on armlite.litert, with the public models."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as theirs

from armlite import ArmliteError
from armlite import litert as ours
from support.tflite.judge import assert_same

KWS, LSTM, SSD = "kws_dscnn_int8.tflite", "lstm_mnist_f32.tflite", "ssd_mobilenet_v1_uint8.tflite"


def both(script, path, **settings):
    """What the script gives on armlite and on LiteRT."""
    resolver = theirs.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    reference = theirs.Interpreter(model_path=str(path), experimental_op_resolver_type=resolver, **settings)
    return script(ours.Interpreter(model_path=str(path), **settings)), script(reference)


def sample(details, seed=0, shape=None):
    values = np.random.default_rng(seed).random(details["shape"] if shape is None else shape)
    return (values if details["dtype"] == np.float32 else values * 60 + 50).astype(details["dtype"])


def test_details_are_the_same_for_every_model(models):
    def script(interpreter):
        tensors = interpreter.get_tensor_details()
        return [
            interpreter.get_input_details(),
            interpreter.get_output_details(),
            interpreter.get_signature_list(),
            tensors,
            interpreter._get_ops_details(),
            interpreter._get_full_signature_list(),
        ]

    paths = sorted(models.glob("*.tflite"))
    assert len(paths) > 10
    for path in paths:
        assert_same(script(ours.Interpreter(path)), script(theirs.Interpreter(str(path))))


def test_allocating_fills_in_shapes_that_the_file_leaves_out(models):
    def script(interpreter):
        interpreter.allocate_tensors()
        return interpreter.get_output_details()

    assert_same(script(ours.Interpreter(models / SSD, backends="ref")), script(theirs.Interpreter(str(models / SSD))))


@pytest.mark.parametrize("name", [KWS, LSTM, "lstm_mnist_int8.tflite", "dtln_stage1_hybrid.tflite"])
def test_the_usual_script(models, name):
    def script(interpreter):
        interpreter.allocate_tensors()
        for details in interpreter.get_input_details():
            interpreter.set_tensor(details["index"], sample(details))
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    for actual, expected in zip(*both(script, models / name, num_threads=2), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(float), expected, atol=0.05 if actual.dtype.kind == "f" else 4)


def test_views_state_and_reset(models):
    def script(interpreter):
        interpreter.allocate_tensors()
        (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        write, read, answers = interpreter.tensor(source["index"]), interpreter.tensor(result["index"]), []
        write()[0][:, :] = sample(source)[0]
        for turn in range(3):
            if turn == 2:
                interpreter.reset_all_variables()
            interpreter.invoke()
            answers.append(read().copy())
        return answers

    actual, expected = both(script, models / LSTM)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert (actual[0] == actual[2]).all() and (actual[0] != actual[1]).any()


def test_resizing_the_batch(models):
    def script(interpreter):
        (source,), seen = interpreter.get_input_details(), []
        for batch in (3, 1, 2):
            interpreter.resize_tensor_input(source["index"], [batch, 49, 10, 1], strict=True)
            interpreter.allocate_tensors()
            details = [*interpreter.get_input_details(), *interpreter.get_output_details()]
            interpreter.set_tensor(source["index"], sample(details[0]))
            interpreter.invoke()
            seen.append((details, interpreter.get_tensor(details[1]["index"]).argmax(-1)))
        return seen

    assert_same(*both(script, models / KWS))


def test_a_signature_runner(models):
    def script(interpreter):
        runner = interpreter.get_signature_runner()
        inputs = {name: sample(details) for name, details in runner.get_input_details().items()}
        return runner(**inputs), runner.get_input_details(), runner.get_output_details()

    actual, expected = both(script, models / LSTM)
    assert_same(actual[1:], expected[1:])
    np.testing.assert_allclose(actual[0]["sequential"], expected[0]["sequential"], atol=1e-4)


def test_constants_and_preserved_tensors(models):
    def script(interpreter):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, sample(interpreter.get_input_details()[0]))
        interpreter.invoke()
        return [interpreter.get_tensor(index).astype(int) for index in range(25)]

    for actual, expected in zip(*both(script, models / KWS, experimental_preserve_all_tensors=True)):
        np.testing.assert_allclose(actual, expected, atol=3, strict=True)


def allocated(interpreter):
    interpreter.allocate_tensors()
    return interpreter


def resized(interpreter, shape):
    interpreter.resize_tensor_input(0, shape)
    return interpreter


WORD = np.zeros((1, 49, 10, 1), np.int8)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda i: i.invoke(), RuntimeError, "allocate_tensors"),
        (lambda i: i.set_tensor(0, WORD), ValueError, "allocate_tensors"),
        (lambda i: i.tensor(0)(), ValueError, "allocate_tensors"),
        (lambda i: allocated(i).set_tensor(0, WORD.astype(np.float32)), ValueError, "scale 0.58.*got float32"),
        (lambda i: allocated(i).set_tensor(0, WORD[0]), ValueError, r"got int8\[49, 10, 1\]"),
        (lambda i: allocated(i).get_tensor(999), ValueError, "no tensor 999"),
        (lambda i: allocated(i).get_tensor(-1), ValueError, "no tensor -1"),
        (lambda i: allocated(i).get_tensor(25), ValueError, "experimental_preserve_all_tensors"),
        (lambda i: resized(allocated(i), [2, 49, 10, 1]).invoke(), RuntimeError, "after any resize"),
        (lambda i: i.resize_tensor_input(0, [1, 48, 10, 1], strict=True), RuntimeError, "strict"),
        (lambda i: i.resize_tensor_input(0, [-1, 49, 10, 1]), RuntimeError, "negative"),
        (lambda i: resized(i, [49, 10]).allocate_tensors(), RuntimeError, "rank"),
        (lambda i: i.get_signature_runner(), ValueError, "0 signatures"),
        (lambda i: i.get_signature_runner("serve"), ValueError, "no signature 'serve'"),
        (lambda i: i.get_tensor_details(1), ValueError, "no subgraph 1"),
        (lambda i: type(i)(), ValueError, "model_path or model_content"),
        (lambda i: type(i)(model_path="absent.tflite"), ValueError, "no file"),
        (lambda i: type(i)(model_content=b"<html>not a model</html>"), ValueError, "model_content"),
        (lambda i: type(i)(model_path="absent.tflite", num_threads=0), ValueError, "num_threads"),
    ],
)
def test_mistakes_raise_what_litert_raises(models, mistake, error, message):
    content = (models / KWS).read_bytes()
    with pytest.raises(error):
        mistake(theirs.Interpreter(model_content=content))
    with pytest.raises(error, match=message) as raised:
        mistake(ours.Interpreter(model_content=content, backends="ref"))
    assert isinstance(raised.value, ArmliteError)


def test_delegates_are_refused_as_scripts_expect(models):
    with pytest.raises(ValueError, match="backends="):
        ours.load_delegate("libedgetpu.so.1")
    with pytest.raises(ValueError, match="backends="):
        ours.Delegate("libedgetpu.so.1")
    with pytest.raises(ValueError, match="backends="):
        ours.Interpreter(models / KWS, experimental_delegates=[object()])


def test_every_argument_by_position(models):
    def script(module):
        arguments = str(models / KWS), None, None, 1, module.OpResolverType.AUTO, False, True, False, True, True, True
        return module.Interpreter(*arguments).get_tensor_details()

    assert_same(script(ours), script(theirs))


def test_an_interpreter_with_custom_operators(models):
    def script(module):
        path = str(models / "ssd_mobilenet_v1_uint8.tflite")
        with pytest.raises(ValueError):
            module.InterpreterWithCustomOps(["NoSuchRegisterer"], model_path=path)
        interpreter = module.InterpreterWithCustomOps([], model_path=path, num_threads=1)
        return [isinstance(interpreter, module.Interpreter), interpreter._get_ops_details()[-1]]

    assert_same(script(ours), script(theirs))
