"""The same scripts on LiteRT and on armlite.litert, with models that have what the public ones lack."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as theirs

from armlite import litert as ours
from armlite.litert import session
from support.tflite.formats import Maker
from support.tflite.judge import assert_close, assert_same
from support.tflite.recurrent import BATCH, INPUTS, lstm_states, lstm_weights
from support.tflite.writer import TANH, Graph, Op, const, given, result, write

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


def remembering(signature):
    """An LSTM, a count of the runs in a resource variable, and seeded noise."""
    m = Maker("float32", 0)
    x, y = given(m.values((BATCH, 3, INPUTS), -1, 1), signature=signature), result()
    lstm = Op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [x, *lstm_weights(m, ())[0], *lstm_states(())],
        [y],
        fused_activation_function=TANH,
    )
    (handle, first), old, count, noise = (result("resource") for _ in range(2)), result(), result(), result(shape=(3,))
    steps = [
        Op("CALL_ONCE", [], [], init_subgraph_index=1),
        lstm,
        Op("VAR_HANDLE", [], [handle], shared_name="runs"),
        Op("READ_VARIABLE", [handle], [old]),
        Op("ADD", [old, const(1.0)], [count]),
        Op("ASSIGN_VARIABLE", [handle, count], []),
        Op("RANDOM_UNIFORM", [const([3])], [noise], seed=1),
    ]
    start = [Op("VAR_HANDLE", [], [first], shared_name="runs"), Op("ASSIGN_VARIABLE", [first, const(10.0)], [])]
    return write(Graph([x], [y, count, noise], steps), Graph([], [], start))


@pytest.mark.parametrize("signature", [(BATCH, -1, INPUTS), None], ids=["declared", "forced"])
def test_a_resize_clears_all_state_but_resource_variables(signature):
    def script(interpreter):
        for lengths in [3], [3], [5], [], [2, 5], [5], [0], [3]:
            for length in lengths:
                interpreter.resize_tensor_input(0, (BATCH, length, INPUTS))
            interpreter.allocate_tensors()
            if 0 not in lengths:
                interpreter.tensor(0)()[...] = 0.5
            interpreter.invoke()
            for details in interpreter.get_output_details():
                yield interpreter.get_tensor(details["index"]) if all(details["shape"]) else details["shape"]

    data, plain = remembering(signature), theirs.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    reference = theirs.Interpreter(model_content=data, experimental_op_resolver_type=plain)
    for found, wanted in zip(
        script(ours.Interpreter(model_content=data, backends="ref")), script(reference), strict=True
    ):
        assert_close(found, wanted)


def test_resizing_again_and_again_past_the_file_imports_it_only_twice_more(monkeypatch):
    def script(interpreter):
        answers = []
        for rows in 2, 3, 1, 7, 4:
            interpreter.resize_tensor_input(0, (rows, 3))
            interpreter.allocate_tensors()
            interpreter.set_tensor(0, ROW.repeat(rows, 0) * rows)
            interpreter.invoke()
            answers.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
        return answers

    imported, build = [], session.build_network
    monkeypatch.setattr(session, "build_network", lambda *given: imported.append(given[1]) or build(*given))
    agree(script, write(Graph.around(Op("MUL", [given(ROW, name="x"), const(2.0)], [result(shape=(1, 3))]))))
    assert imported == [{}, {"x": (2, 3)}, {"x": (None, 3)}]


def test_running_out_of_memory_for_the_tensors_is_explained(monkeypatch):
    def refuse(_):
        raise MemoryError

    interpreter = ours.Interpreter(model_content=write(Graph.around(Op("TANH", [given(ROW)], [result()]))))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="not enough memory"):
        patch.setattr(session, "_zeros", refuse)
        interpreter.allocate_tensors()
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert interpreter.get_tensor(1).tolist() == [[0, 0, 0]]
