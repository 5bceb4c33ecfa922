"""The same scripts on LiteRT and on armlite.litert, with models that have what the public ones lack."""

import numpy as np
import pytest

from armlite import litert as ours
from tests.litert.test_public_models import assert_same, theirs
from tests.tflite.writer import Graph, Op, const, given, result, write

ROW = np.float32([[1, 2, 3]])


def agree(script, data):
    assert_same(script(ours.Interpreter(model_content=data)), script(theirs.Interpreter(model_content=data)))


def two_signatures():
    a, b, x = given(ROW, signature=(-1, 3)), given(ROW, signature=(-1, 3)), given(ROW)
    total, difference, doubled = (result(shape=(1, 3)) for _ in range(3))
    mix = Graph([b, a], [total, difference], [Op("ADD", [a, b], [total]), Op("SUB", [a, b], [difference])])
    double = Graph([x], [doubled], [Op("MUL", [x, const(2.0)], [doubled])])
    signatures = {"double": (1, {"x": x}, {"y": doubled}), "mix": (0, {"b": b, "a": a}, {"z": total, "d": difference})}
    return write(mix, double, signatures=signatures)


def test_signatures_follow_the_shapes_that_they_are_given():
    def script(interpreter):
        mix, double = map(interpreter.get_signature_runner, ("mix", "double"))
        seen = [dict(sorted(interpreter.get_signature_list().items())), interpreter.num_subgraphs()]
        for rows in 1, 4, 2:
            x = np.tile(ROW, (rows, 1))
            seen += [mix(a=x * 3, b=x), double(x=x.T.copy()), double.get_input_details(), double.get_output_details()]
        return seen

    agree(script, two_signatures())


@pytest.mark.parametrize("module", [ours, theirs])
def test_a_signature_is_called_by_name_with_all_its_inputs(module):
    interpreter = module.Interpreter(model_content=two_signatures())
    runner = interpreter.get_signature_runner("mix")
    for call in interpreter.get_signature_runner, lambda: runner(a=ROW), lambda: runner(a=ROW, c=ROW):
        with pytest.raises(ValueError):
            call()


def test_a_shape_that_depends_on_data_is_known_after_invoke():
    def script(interpreter):
        interpreter.allocate_tensors()
        seen = []
        for mask in [True, False, True], [False, False, True]:
            interpreter.set_tensor(0, np.array(mask))
            interpreter.invoke()
            seen += [interpreter.get_tensor(1), interpreter.get_output_details()[0]["shape"]]
        return seen

    agree(script, write(Graph.around(Op("WHERE", [given([True] * 3)], [result("int64")]))))


def test_results_are_copies_and_inputs_are_not_kept():
    def script(interpreter):
        interpreter.allocate_tensors()
        interpreter.set_tensor(np.int32(0), x := ROW.copy())
        x[...] = 0
        interpreter.invoke()
        interpreter.get_tensor(1)[...] = 0
        return interpreter.get_tensor(1)

    agree(script, write(Graph.around(Op("NEG", [given(ROW)], [result(shape=(1, 3))]))))


def test_signatures_that_share_a_variable_are_refused_rather_than_answered_wrongly():
    (first, second), x, y = (result("resource") for _ in range(2)), given(ROW), result(shape=(1, 3))
    store = Graph([x], [x], [Op("VAR_HANDLE", [], [first], shared_name="v"), Op("ASSIGN_VARIABLE", [first, x], [])])
    fetch = Graph([], [y], [Op("VAR_HANDLE", [], [second], shared_name="v"), Op("READ_VARIABLE", [second], [y])])
    data = write(store, fetch, signatures={"store": (0, {"x": x}, {"x": x}), "fetch": (1, {}, {"y": y})})
    interpreter = ours.Interpreter(model_content=data)
    interpreter.get_signature_runner("store")(x=ROW)
    with pytest.raises(RuntimeError, match="share the variable 'v'"):
        interpreter.get_signature_runner("fetch")()
