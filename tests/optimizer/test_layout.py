import pytest

from armlite import layers
from armlite.optimizer.layout.cancelling import transposed_bytes
from tests.optimizer.support import TO_FIRST, TO_LAST, Sketch, labels


def shuffle(n, x, groups=2):
    batch, channels, *size = x.shape
    grouped = n.reshape(x, (batch, groups, channels // groups, *size))
    return n.reshape(n.transpose(grouped, (0, 2, 1, 3, 4)), x.shape)


def even_channels(n, x):
    batch, channels, height, width = x.shape
    pairs = n.transpose(n.reshape(x, (batch * channels // 2, 2, height * width)), (1, 0, 2))
    return n.gather(n.reshape(pairs, (2, batch, channels // 2, height, width)), 0)


def squeeze_excite(n, x):
    return n.mul(x, n.logistic(n.planar_conv(n.mean(x, (2, 3), keep_dims=True), x.shape[1])))


def flat_squeeze_excite(n, x):
    gate = n.logistic(n.fully_connected(n.mean(x, (2, 3)), n.floats(6, 6)))
    return n.mul(n.reshape(gate, (-1, 6, 1, 1)), x)


BETWEEN = {
    "unary": lambda n, x: n.tanh(x),
    "residual": lambda n, x: n.add(x, n.planar_conv(x, 6)),
    "channel constant": lambda n, x: n.binary("prelu", x, n.floats(6, 1, 1)),
    "row constant": lambda n, x: n.binary("maximum", n.floats(4), x),
    "full constant": lambda n, x: n.sub(x, n.floats(1, 6, 5, 4)),
    "select": lambda n, x: n.apply(layers.Select(), n.binary("less", x, 0.5), x, n.floats(5, 1)),
    "casts": lambda n, x: n.apply(layers.Cast(dtype="float32"), n.apply(layers.Cast(dtype="float64"), x)),
    "quantisation": lambda n, x: n.through_bytes(x, 1e-9),
    "concat": lambda n, x: n.concat([x, n.planar_conv(x, 3), n.tanh(x)], -3),
    "split": lambda n, x: n.mul(*n.split(x, 2, 1)),
    "slice": lambda n, x: n.cut(x, 2, 1, None, 2),
    "pad": lambda n, x: n.pad(x, [(0, 0), (1, 0), (2, 1), (0, 1)], mode="reflect"),
    "tile": lambda n, x: n.apply(layers.Tile(repeats=(1, 2, 1, 3)), x),
    "resize": lambda n, x: n.apply(layers.Resize(op="linear", sizes=(None, None, 7, 9), scales=(1, 1, 1.5, 2.3)), x),
    "channel mean": lambda n, x: n.sub(x, n.mean(x, 1, keep_dims=True)),
    "softmax": lambda n, x: n.softmax(x, 1),
    "instance norm": lambda n, x: n.apply(layers.Normalize(op="layer", axes=(2, 3)), x, n.floats(6, 1, 1)),
    "norm along rows": lambda n, x: n.apply(layers.Normalize(op="layer"), x),
    "gather": lambda n, x: n.gather(x, [3, 0, 1], 1),
    "squeeze-excite": squeeze_excite,
    "flat squeeze-excite": flat_squeeze_excite,
    "even channels": even_channels,
    "merged pixels": lambda n, x: n.reshape(n.tanh(n.reshape(x, (x.shape[0], 6, 20))), (x.shape[0], 6, 2, 10)),
}


def transposes(graph):
    return [layer for layer in graph.layers if layer.type == "Transpose"]


@pytest.mark.parametrize(
    ("between", "batch"),
    [(name, batch) for name in BETWEEN for batch in (1, 2) if (name, batch) != ("even channels", 2)],
)
def test_transposes_stay_only_at_the_edges(between, batch):
    n = Sketch((batch, 3, 5, 4))
    graph = n.tidied(n.planar_conv(BETWEEN[between](n, n.planar_conv(n.x, 6, 3))))
    inner = [
        layer for layer in transposes(graph) if layer.inputs[0] is not n.x and layer.outputs[0] not in graph.results
    ]
    assert inner == []


def test_unknown_sizes_do_not_stop_it():
    n = Sketch((None, 3, None, None))
    y = n.planar_conv(n.x, 6)
    assert len(transposes(n.tidied(n.planar_conv(squeeze_excite(n, n.add(y, n.tanh(y))))))) == 2


@pytest.mark.parametrize("batch", [1, 2])
def test_a_channel_shuffle_moves_only_channels(batch):
    n = Sketch((batch, 3, 5, 4))
    _, inner, _ = transposes(n.tidied(n.planar_conv(shuffle(n, n.planar_conv(n.x, 6)))))
    assert inner.descriptor.permutation == (0, 1, 2, 4, 3)


def test_a_pixel_shuffle_takes_one_transpose():
    n = Sketch((1, 3, 5, 4))
    blocks = n.transpose(n.reshape(n.planar_conv(n.x, 12), (1, 3, 2, 2, 5, 4)), (0, 1, 4, 2, 5, 3))
    assert len(transposes(n.tidied(n.planar_conv(n.reshape(blocks, (1, 3, 10, 8)))))) == 3


@pytest.mark.parametrize("batch", [1, 2, None])
def test_one_dimensional_convolutions_fuse_and_lose_their_reshapes(batch):
    n = Sketch((batch, 4, 9))

    def block(x):
        y = n.conv2d(n.expand_dims(n.transpose(x, (0, 2, 1)), 1), n.floats(4, 1, 3, 4), padding="same")
        return n.relu(n.mul(n.transpose(n.squeeze(y, 1), (0, 2, 1)), n.floats(4, 1)))

    left = n.becomes(block(block(n.x)))
    assert left[2:-2] == ["Conv2d", "Conv2d"]


def test_the_last_activation_still_fuses():
    n = Sketch((1, 3, 5, 4))
    assert n.becomes(n.relu(n.add(n.planar_conv(n.x), n.floats(4, 1, 1)))) == ["Transpose", "Conv2d", "Transpose"]


def test_a_transpose_stays_before_an_enlargement_and_goes_behind_a_reduction():
    n = Sketch((1, 3, 5, 4))
    large = n.apply(layers.Resize(op="nearest", sizes=(None, None, 50, 40)), n.relu(n.planar_conv(n.x)))
    assert n.becomes(n.tanh(large))[1:] == ["Conv2d", "Transpose", "Resize(nearest)", "Unary(tanh)"]
    n = Sketch((1, 3, 5, 4))
    classes = n.apply(layers.ArgReduce(op="max", axis=1), n.planar_conv(n.x))
    assert n.becomes(classes) == ["Transpose", "Conv2d", "ArgReduce(max)"]


def test_one_transpose_does_not_become_two():
    n = Sketch((1, 5, 4, 3))
    y = n.transpose(n.x, TO_FIRST)
    assert transposed_bytes(n.tidied(n.tanh(y), n.logistic(y), y)) == n.x.info.nbytes


def test_a_softmax_keeps_its_last_axis():
    n = Sketch((3, 4))
    assert n.becomes(n.softmax(n.transpose(n.x, (1, 0)))) == ["Transpose", "Softmax"]


def test_the_input_shares_one_transpose_between_a_convolution_and_its_residual():
    n = Sketch((1, 4, 5, 3))
    assert len(transposes(n.tidied(n.planar_conv(n.add(n.x, n.planar_conv(n.x)))))) == 2


def test_padding_of_the_input_reaches_the_convolution():
    n = Sketch((1, 3, 5, 4))
    padded = n.transpose(n.pad(n.x, [(0, 0), (0, 0), (1, 2), (0, 1)]), TO_LAST)
    assert labels(n.tidied(n.conv2d(padded, n.floats(4, 3, 3, 3)))) == ["Transpose", "Conv2d"]
