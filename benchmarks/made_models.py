"""The benchmark models that nobody publishes as files, made from published weights or from seeded ones."""

import itertools
import math
import os

import numpy as np

from armlite import TensorInfo
from armlite.tools.images import read_image

PICTURE_SHAPE = (1, 3, 224, 224)


def dequantised(source, target):
    """A TFLite model with one scale for each tensor, in float32."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as tflite

    model = tflite.ModelT.InitFromPackedBuf(source.read_bytes(), 0)
    (graph,) = model.subgraphs
    makers = {operator.outputs[0]: operator for operator in graph.operators}
    for index, tensor in enumerate(graph.tensors):
        if tensor.quantization is None or tensor.quantization.scale is None:
            continue
        scale, zero_point = float(tensor.quantization.scale[0]), int(tensor.quantization.zeroPoint[0])
        holder, options = model.buffers[tensor.buffer], getattr(makers.get(index), "builtinOptions", None)
        if holder.data is not None and len(holder.data):
            steps = holder.data.view(np.int32 if tensor.type == tflite.TensorType.INT32 else np.uint8)
            holder.data = np.float32((steps.astype(np.int64) - zero_point) * scale).view(np.uint8)
        elif hasattr(options, "dilationHFactor") and not zero_point and math.isclose(255 * scale, 6, rel_tol=1e-3):
            # A convolution whose output spans 0 to 6 got its ReLU6 from saturating.
            options.fusedActivationFunction = tflite.ActivationFunctionType.RELU6
        tensor.type, tensor.quantization = tflite.TensorType.FLOAT32, None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    target.write_bytes(builder.Output())


def resnet(checkpoint, target):
    """A ResNet of timm's in ONNX, with its batch norms left for the runtimes to fold."""
    import onnx
    from safetensors.numpy import load_file

    # ONNX's text form has no dots in its names.
    weights = {key.replace(".", "_"): array for key, array in load_file(checkpoint).items() if array.ndim}
    lines = []

    def emit(result, operation):
        lines.append(f"{result} = {operation}")
        return result

    def normed_conv(x, conv, norm, stride=1):
        side = weights[f"{conv}_weight"].shape[2]
        window = f"kernel_shape = {[side] * 2}, strides = {[stride] * 2}, pads = {[side // 2] * 4}"
        emit(conv, f"Conv <{window}> ({x}, {conv}_weight)")
        statistics = f"{norm}_weight, {norm}_bias, {norm}_running_mean, {norm}_running_var"
        return emit(norm, f"BatchNormalization ({conv}, {statistics})")

    def relu(x):
        return emit(f"{x}_relu", f"Relu ({x})")

    def block(x, name, stride):
        last = 3 if f"{name}_conv3_weight" in weights else 2
        y = x
        for n in range(1, last + 1):  # the stride is in the last convolution but one
            y = normed_conv(relu(y) if n > 1 else y, f"{name}_conv{n}", f"{name}_bn{n}", stride if n == last - 1 else 1)
        if f"{name}_downsample_0_weight" in weights:
            x = normed_conv(x, f"{name}_downsample_0", f"{name}_downsample_1", stride)
        return relu(emit(name, f"Add ({x}, {y})"))

    stem = relu(normed_conv("image", "conv1", "bn1", 2))
    x = emit("pooled", f"MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> ({stem})")
    for stage, index in itertools.product(range(1, 5), range(36)):
        if f"layer{stage}_{index}_conv1_weight" in weights:
            x = block(x, f"layer{stage}_{index}", 2 if stage > 1 and index == 0 else 1)
    emit("mean", f"GlobalAveragePool ({x})")
    emit("features", "Flatten (mean)")
    emit("scores", "Gemm <transB = 1> (features, fc_weight, fc_bias)")
    ports = "(float[batch, 3, 224, 224] image) => (float[batch, 1000] scores)"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> resnet {ports} {{ {" ".join(lines)} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in weights.items())
    onnx.save(model, target)


class _Sketch:
    """An ONNX graph as it is written, with seeded weights. `sketch.Add(a, b)` adds a node; arrays become constants."""

    def __init__(self):
        self.nodes, self.constants, self.channels = [], {}, {"images": 3}
        self._random = np.random.default_rng(0)

    def __getattr__(self, kind):
        from onnx.helper import make_node

        def add(*inputs, **attributes):
            name = f"{kind}{len(self.nodes)}"
            names = [each if isinstance(each, str) else f"{name}_{place}" for place, each in enumerate(inputs)]
            self.constants |= {key: np.asarray(each) for key, each in zip(names, inputs) if not isinstance(each, str)}
            self.nodes.append(make_node(kind, names, [name], name, **attributes))
            self.channels[name] = self.channels.get(names[0])
            return name

        return add

    def linear(self, x, channels, side=1, stride=1, gain=1.0, bias=0.0):
        shape = channels, self.channels[x], side, side
        weights = self._random.normal(0, gain / math.sqrt(math.prod(shape[1:])), shape)
        weights -= weights.mean((1, 2, 3), keepdims=True)  # or the activations' mean would drown what varies
        y = self.Conv(x, np.float32(weights), np.full(channels, bias, "f4"), strides=[stride] * 2, pads=[side // 2] * 4)
        self.channels[y] = channels
        return y

    def conv(self, x, channels, side=1, stride=1):
        y = self.linear(x, channels, side, stride, gain=1.3, bias=1.0)  # which leaves some thousand boxes to suppress
        return self.Mul(y, self.Sigmoid(y))

    def joined(self, *parts):
        y = self.Concat(*parts, axis=1)
        self.channels[y] = sum(map(self.channels.get, parts))
        return y

    def part(self, x, start, stop):
        y = self.Slice(x, [start], [stop], [1])
        self.channels[y] = stop - start
        return y

    def stage(self, x, channels, depth=1, residual=False):
        """Half of the channels go through the bottlenecks, and all that those give is joined at the end."""
        x, half = self.conv(x, channels), channels // 2
        parts = [self.part(x, 0, half), self.part(x, half, channels)]
        for _ in range(depth):
            y = self.conv(self.conv(parts[-1], half, 3), half, 3)
            parts.append(self.Add(y, parts[-1]) if residual else y)
        return self.conv(self.joined(*parts), channels)


def _pyramid(s):
    """The features at strides of 8, 16 and 32."""
    x, levels = s.conv("images", 16, 3, 2), []
    for channels, depth in (32, 1), (64, 2), (128, 2), (256, 1):
        levels.append(x := s.stage(s.conv(x, channels, 3, 2), channels, depth, residual=True))
    pools = [s.conv(x, 128)]
    for _ in range(3):
        pools.append(s.MaxPool(pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    _, fine, middle, coarse = *levels[:3], s.conv(s.joined(*pools), 256)
    middle = s.stage(s.joined(s.Resize(coarse, "", np.float32([1, 1, 2, 2])), middle), 128)
    fine = s.stage(s.joined(s.Resize(middle, "", np.float32([1, 1, 2, 2])), fine), 64)
    middle = s.stage(s.joined(s.conv(fine, 64, 3, 2), middle), 128)
    return {8: fine, 16: middle, 32: s.stage(s.joined(s.conv(middle, 128, 3, 2), coarse), 256)}


def _candidates(s, features, stride):
    """Corners `[batch, 4, cells]` and scores `[batch, 80, cells]`. A distance to a side is a mean over 16 bins."""
    bins, logits = (
        s.linear(s.conv(s.conv(features, width, 3), width, 3), width, bias=bias) for width, bias in ((64, 0), (80, -5))
    )
    shares = s.Softmax(s.Reshape(bins, [0, 4, 16, -1]), axis=2)
    reaches = s.ReduceSum(s.Mul(shares, np.arange(16, dtype="f4")[:, None]), [2], keepdims=0)
    counts = (s.Cast(s.Gather(s.Shape(features), axis), to=1) for axis in (2, 3))
    ys, xs = (s.Range(np.float32(0.5), count, np.float32(1)) for count in counts)
    grid = [s.Reshape(s.Expand(each, s.Shape(features, start=2)), [1, -1]) for each in (s.Unsqueeze(ys, [1]), xs)]
    corners = s.Add(s.Concat(*grid, *grid, axis=0), s.Mul(reaches, np.float32([[-1], [-1], [1], [1]])))
    return s.Mul(corners, np.float32(stride)), s.Sigmoid(s.Reshape(logits, [0, 80, -1]))


def detector(target):
    """The layers of a small YOLO, for pictures of any size, and suppression by class. It has learnt nothing."""
    import onnx

    s = _Sketch()
    levels = [_candidates(s, features, stride) for stride, features in _pyramid(s).items()]
    corners, scores = (s.Concat(*parts, axis=2) for parts in zip(*levels))
    boxes = s.Transpose(corners, perm=[0, 2, 1])
    kept = s.NonMaxSuppression(boxes, scores, [300], np.float32([0.45]), np.float32([0.25]))
    found = {"boxes": s.GatherND(boxes, s.Gather(kept, [0, 2], axis=1)), "scores": s.GatherND(scores, kept)}
    ports = "(float[batch, 3, height, width] images) => (float[found, 4] boxes, float[found] scores)"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> detector {ports} {{ }}')
    model.graph.node.extend([*s.nodes, *(onnx.helper.make_node("Identity", [x], [name]) for name, x in found.items())])
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in s.constants.items())
    onnx.save(model, target)


def quantised(source, picture, target):
    """An ONNX classifier in QDQ form: uint8 activations, and a scale for each channel of the weights."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

    image = read_image(picture, TensorInfo(PICTURE_SHAPE))
    views = [{"image": np.ascontiguousarray(view)} for view in (image, image[..., ::-1], image[:, ::-1])]

    class Views(CalibrationDataReader):
        def get_next(self):
            return views.pop() if views else None

    quant_pre_process(source, target, skip_symbolic_shape=True)  # folds the batch norms
    quantize_static(target, target, Views(), per_channel=True, activation_type=QuantType.QUInt8)


def exported(repository, task, file, target):
    """One of the files that optimum exports for a model on the Hub."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from optimum.exporters.onnx import main_export

    main_export(repository, target.parent / "exported", task=task, do_validation=False)
    (target.parent / "exported" / file).replace(target)
