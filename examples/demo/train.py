"""Draws shapes, trains a small classifier on them with NumPy, and writes it as an int8 TFLite file.

    python examples/demo/train.py [FOLDER]

It writes model.tflite, labels.txt and picture.png, and needs ai-edge-litert for the TFLite schema.
"""

import itertools
import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from PIL import Image, ImageDraw

LABELS = ["circle", "square", "triangle", "cross"]
SIZE = 32
CHANNELS = [3, 16, 32, 48]


def draw(label, rng, size=96):
    """One shape of random size, place, angle and colour."""
    dark, light = tuple(rng.integers(0, 110, 3)), tuple(rng.integers(145, 256, 3))
    paper, ink = (dark, light) if rng.random() < 0.5 else (light, dark)
    corners = {"circle": 48, "square": 4, "triangle": 3, "cross": 4}[label]
    angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
    centre, radius = rng.uniform(0.4, 0.6, 2) * size, rng.uniform(0.25, 0.4) * size
    points = [tuple(centre + radius * np.array([np.cos(angle), np.sin(angle)])) for angle in angles]
    picture = Image.new("RGB", (size, size), paper)
    pen = ImageDraw.Draw(picture)
    if label == "cross":
        for bar in (points[::2], points[1::2]):
            pen.line(bar, ink, size // 9)
    else:
        pen.polygon(points, ink)
    return picture


def examples(count, rng):
    classes = rng.integers(0, len(LABELS), count)
    pictures = [draw(LABELS[index], rng).resize((SIZE, SIZE), Image.Resampling.BILINEAR) for index in classes]
    return (np.array(pictures, np.float32) - 128) / 128, classes


def windows(size):
    """For each tap of a 3x3 kernel with a stride of 2, the part of the input that it reads."""
    return [np.s_[:, y : y + size - 2 : 2, x : x + size - 2 : 2] for y in range(3) for x in range(3)]


def forward(parameters, x):
    """The activations, from the input to the logits, and the patches that each convolution read."""
    activations, patches = [x], []
    for weights, bias in parameters[:-1]:
        patches.append(np.concatenate([x[window] for window in windows(x.shape[1])], axis=-1))
        x = np.maximum(np.tensordot(patches[-1], weights, (3, 1)) + bias, 0)
        activations.append(x)
    pooled = x.mean(axis=(1, 2))
    return [*activations, pooled, pooled @ parameters[-1][0].T + parameters[-1][1]], patches


def gradients(parameters, x, classes):
    (*maps, pooled, logits), patches = forward(parameters, x)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = (error / error.sum(axis=1, keepdims=True) - np.eye(len(LABELS), dtype=np.float32)[classes]) / len(x)
    found = [(error.T @ pooled, error.sum(axis=0))]
    error = (error @ parameters[-1][0])[:, None, None] / maps[-1].shape[1] ** 2
    for index in reversed(range(len(patches))):
        error = error * (maps[index + 1] > 0)
        found.append((np.tensordot(error, patches[index], ((0, 1, 2), (0, 1, 2))), error.sum(axis=(0, 1, 2))))
        taps = np.split(np.tensordot(error, parameters[index][0], (3, 0)), 9, axis=-1)
        error = np.zeros_like(maps[index])
        for window, tap in zip(windows(error.shape[1]), taps):
            error[window] += tap
    return found[::-1]


def train(x, classes, rng, steps=5000):
    """Adam, with a rate that falls to nothing."""
    shapes = [(after, 9 * before) for before, after in itertools.pairwise(CHANNELS)] + [(len(LABELS), CHANNELS[-1])]
    parameters = [
        (rng.normal(0, (2 / n) ** 0.5, (m, n)).astype(np.float32), np.zeros(m, np.float32)) for m, n in shapes
    ]
    flat = list(itertools.chain(*parameters))
    means, squares = ([np.zeros_like(array) for array in flat] for _ in range(2))
    for step in range(steps):
        batch = rng.integers(0, len(x), 32)
        slopes = itertools.chain(*gradients(parameters, x[batch], classes[batch]))
        for array, slope, mean, square in zip(flat, slopes, means, squares):
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope**2 - square)
            array -= 0.005 * (1 - step / steps) * mean / (np.sqrt(square) + 1e-8)
    return parameters


class Writer:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, subgraphs=[self.graph], operatorCodes=[], buffers=[schema.BufferT()])

    def tensor(self, name, shape, kind, scale=None, zero_point=0, value=None):
        tensor = schema.TensorT(name=name, shape=list(shape), type=getattr(schema.TensorType, kind))
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
        if value is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.rint(value).astype(kind.lower()).ravel().view(np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def activation(self, name, observed):
        """An int8 tensor whose range is that of the values that were seen in it."""
        low, high = min(observed.min(), 0), observed.max()
        scale = (high - low) / 255
        return self.tensor(name, (1, *observed.shape[1:]), "INT8", scale, round(-128 - low / scale))

    def weighted(self, name, x, weights, bias, shape):
        """The inputs of a layer with weights, which get a scale for each output channel."""
        scales = np.abs(weights).max(axis=1) / 127
        products = scales * self.graph.tensors[x].quantization.scale[0]
        return [
            x,
            self.tensor(f"{name}/weights", shape, "INT8", scales, value=weights / scales[:, None]),
            self.tensor(f"{name}/bias", bias.shape, "INT32", products, value=bias / products),
        ]

    def operator(self, name, inputs, output, options=None):
        code = getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=[output])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        self.graph.operators.append(operator)
        return output


def to_tflite(parameters, calibration):
    (_, *maps, pooled, logits), _ = forward(parameters, calibration)
    writer, relu = Writer(), schema.ActivationFunctionType.RELU
    image = writer.tensor("image", (1, SIZE, SIZE, 3), "UINT8", 1 / 128, 128)
    x = writer.operator("QUANTIZE", [image], writer.tensor("signed", (1, SIZE, SIZE, 3), "INT8", 1 / 128))
    for number, ((weights, bias), observed) in enumerate(zip(parameters, maps), 1):
        inputs = writer.weighted(f"conv{number}", x, weights, bias, (len(weights), 3, 3, weights.shape[1] // 9))
        options = schema.Conv2DOptionsT(schema.Padding.VALID, strideW=2, strideH=2, fusedActivationFunction=relu)
        x = writer.operator("CONV_2D", inputs, writer.activation(f"conv{number}", observed), options)
    axes = writer.tensor("axes", (2,), "INT32", value=[1, 2])
    x = writer.operator("MEAN", [x, axes], writer.activation("pooled", pooled), schema.ReducerOptionsT())
    inputs = writer.weighted("logits", x, *parameters[-1], parameters[-1][0].shape)
    x = writer.operator("FULLY_CONNECTED", inputs, writer.activation("logits", logits), schema.FullyConnectedOptionsT())
    shape = (1, len(LABELS))
    x = writer.operator(
        "SOFTMAX", [x], writer.tensor("softmax", shape, "INT8", 1 / 256, -128), schema.SoftmaxOptionsT(1)
    )
    scores = writer.operator("QUANTIZE", [x], writer.tensor("scores", shape, "UINT8", 1 / 256))
    writer.graph.inputs, writer.graph.outputs = [image], [scores]
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def main(folder):
    rng = np.random.default_rng(0)
    x, classes = examples(12000, rng)
    parameters = train(x, classes, rng)
    unseen, answers = examples(1000, rng)
    accuracy = np.mean(forward(parameters, unseen)[0][-1].argmax(axis=1) == answers)
    print(f"Right on {accuracy:.1%} of {len(answers)} new drawings, before quantisation")
    (folder / "model.tflite").write_bytes(to_tflite(parameters, x[:500]))
    (folder / "labels.txt").write_text("\n".join(LABELS) + "\n")
    draw("triangle", rng, size=256).save(folder / "picture.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
