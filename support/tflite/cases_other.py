"""One plain case of each stateful, custom and Circle operator, for the table in docs/operators.md."""

import struct

from flatbuffers import flexbuffers

from support.tflite.formats import cases
from support.tflite.recurrent import BATCH, INPUTS, STEPS, UNITS, integer_lstm, lstm_states, lstm_weights
from support.tflite.writer import TANH, Op, result, variable

CASES, case = cases()


def detector(m, anchors=60, classes=4, background=1, **changes):
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": classes}
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.2}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs = [
        m.x(1, anchors, 4),
        m.x(1, anchors, classes + background, low=0, high=1),
        m.c(anchors, 4, low=0.2, high=1),
    ]
    custom = bytes(flexbuffers.Dumps(options | changes))
    return Op("TFLite_Detection_PostProcess", inputs, [result() for _ in range(4)], custom=custom)


@case("TFLite_Detection_PostProcess")
def detection(kind, m):
    yield detector(m)


@case("Convolution2DTransposeBias")
def transposed(kind, m):
    x = m.x(1, 4, 6, 3)
    yield Op(kind, [x, *m.weights(x, 2, 2, 2, 3)], [m.y()], custom=struct.pack("<3i", 1, 2, 2))


def _input(kind, m):
    return m.x(BATCH, STEPS, INPUTS) if "SEQUENCE" in kind else m.x(BATCH, INPUTS)


@case("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(kind, m):
    inputs = [_input(kind, m), *lstm_weights(m, ())[0], *lstm_states(())]
    in_floats = Op(kind, inputs, [result()], fused_activation_function=TANH)
    yield integer_lstm(kind, (), 11) if m.format == "qint8" else in_floats


@case("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(kind, m):
    inputs = [_input(kind, m), *lstm_weights(m, ())[0] * 2, *lstm_states(()), *lstm_states(())]
    yield Op(kind, inputs, [result()], fused_activation_function=TANH, merge_outputs=True, time_major=False)


@case("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")
def rnn(kind, m):
    inputs, outputs = [_input(kind, m)], [result() for _ in range(1 + kind.startswith("BI"))]
    for _ in outputs:
        inputs += [m.c(UNITS, INPUTS), m.c(UNITS, UNITS), m.c(UNITS), variable((BATCH, UNITS))]
    yield Op(kind, inputs, outputs, fused_activation_function=TANH)


@case("SVDF")
def svdf(kind, m):
    if m.format == "qint8":
        operands = m.symmetric(6, INPUTS), m.symmetric(6, 2, dtype="int16"), None, variable((BATCH, 12), "int16", 1e-3)
    else:
        operands = m.c(6, INPUTS), m.c(6, 2), None, variable((BATCH, 12))
    yield Op(kind, [_input(kind, m), *operands], [m.y()], rank=2)


@case("DENSIFY")
def densify(kind, m):
    yield Op(kind, [m.c(2, 3)], [m.y()])


@case("INSTANCE_NORM", "RMS_NORM", "ROPE")
def with_two_vectors(kind, m):
    yield Op(kind, [m.x(1, 3, 5, 4), m.c(4), m.c(4)], [m.y()])


@case("GRU")
def gru(kind, m):
    yield Op(kind, [m.x(4, 1, 5), m.c(9, 3), m.c(9), m.c(9, 5), m.c(9), m.c(1, 3)], [m.y()])
