import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest

import armlite
from armlite import ArmliteError, ArmliteWarning, Network, layers
from armlite.tools.images import read_image
from support.floats import PICTURE, classifier, pictures, text_model, trained


def answers(network, samples):
    with armlite.optimize(network, threads=1) as model:
        return np.array([next(iter(model.run(sample, floats=True).values())) for sample in samples])


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def error(small, network, samples):
    return distance(answers(small, samples), answers(network, samples))


def integer_layers(network):
    return {layer.name for layer in network.layers if layer.macs and layer.inputs[0].dtype.itemsize == 1}


def reported(network, samples, **options):
    reports = []
    return armlite.quantize(network, samples, report=reports.append, threads=1, **options), *reports


def in_onnxruntime(network, path, feed):
    armlite.save(network, path)
    onnx.checker.check_model(path)
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


def dense(*matrices):
    network = Network()
    x = network.input("x", (1, matrices[0].shape[1]))
    for index, weights in enumerate(matrices):
        x = network.fully_connected(x if index == 0 else network.relu(x), weights, name=f"dense{index}")
    network.output(x, "y")
    return network


def test_a_classifier_runs_in_bytes_from_its_first_layer_to_its_last(tmp_path):
    network, others = classifier(), pictures(4, seed=1)
    network.metadata["task"] = "classify"
    before = list(network.layers)
    small = armlite.quantize(network, iter(pictures(10)))
    assert network.layers == before and isinstance(small, Network) and small.metadata == {"task": "classify"}
    assert integer_layers(small) == {"first", "depthwise", "pointwise", "last", "dense"}
    assert [layer.type for layer in small.layers if layer.type.lower().endswith("quantize")] == [
        "Quantize",
        "Dequantize",
    ]
    assert len(small.layers[1].inputs[1].info.quantization.scale) == 16
    assert 0 < error(small, network, others) < 0.03
    there = in_onnxruntime(small, tmp_path / "small.onnx", {"image": others[0]})
    assert distance(there, answers(network, others[:1])) < 0.05
    assert np.array_equal(answers(armlite.load(tmp_path / "small.onnx"), others), answers(small, others))


def test_open_sizes_stay_open():
    network = classifier((None, None, None, 3))
    small = armlite.quantize(network, pictures(3) + pictures(2, shape=(2, 10, 14, 3)))
    assert small.inputs["image"].info == network.inputs["image"].info
    assert error(small, network, pictures(1, shape=(3, 16, 8, 3))) < 0.03


@pytest.mark.parametrize("wild", [np.s_[:], np.s_[0, 3, 3, 1]], ids=["a sample", "a value"])
def test_an_outlier_does_not_coarsen_the_ranges(wild):
    network, samples = classifier(), pictures(10)
    samples[4][wild] *= 1e4
    assert error(armlite.quantize(network, samples), network, pictures(4, seed=1)) < 0.03


def test_biases_take_away_the_mean_error_of_the_weights():
    # Most weights are under half a step, and their inputs are not zero on average. The layer has no bias of its own.
    weights = np.full((2, 4, 1, 400), 1e-5, np.float32)
    weights[:, :, :, 0], weights[:, 1:, :, 1:] = 1, 0.002
    network = Network()
    network.output(network.conv2d(network.input("x", (1, 4, 1, 400)), weights * np.float32(1.1), padding="valid"), "y")
    samples = [np.full((1, 4, 1, 400), 0.5, np.float32) for _ in range(9)]
    for sample, value in zip(samples, np.linspace(-0.5, 0.5, 9)):
        sample[..., 0] = value
    small = armlite.quantize(network, samples)
    (layer,) = (layer for layer in small.layers if layer.macs)
    assert layer.inputs[2].value.all() and error(small, network, samples) < 0.02


def test_pixels_are_held_exactly():
    pixels = np.random.default_rng(0).integers(0, 250, (4, *PICTURE[1:])).astype(np.float32) / 255
    quantization = armlite.quantize(classifier(), pixels, input_type="uint8").inputs["image"].info.quantization
    assert quantization.scale[0] == pytest.approx(1 / 255) and quantization.zero_point == (0,)


def test_a_head_that_joins_pixels_and_scores_stays_float():
    network, random = Network(), np.random.default_rng(0)
    x = network.relu(network.conv2d(network.input("image", PICTURE), trained(random, 16, 3, 3, 3)))
    boxes, scores = (network.conv2d(x, trained(random, 4, 1, 1, 16)) for _ in range(2))
    network.output(network.concat([network.mul(network.logistic(boxes), 640), network.logistic(scores)], 3), "y")
    small, others = armlite.quantize(network, pictures(4)), pictures(2, seed=1)
    assert len(integer_layers(small)) == 3
    assert np.abs(answers(small, others) - answers(network, others))[..., 4:].max() < 0.02


def with_a_loud_channel():
    """One channel between its second and third layers is a thousand times the others, and matters no more."""
    random = np.random.default_rng(0)
    matrices = [trained(random, 24, 24) for _ in range(5)]
    matrices[1][0] = np.abs(matrices[1][0]) * 1000
    matrices[2][:, 0] = 0
    return dense(*matrices), pictures(12, shape=(1, 24))


def test_layers_that_would_ruin_the_model_stay_wider_by_default():
    network, samples = with_a_loud_channel()
    small, report = reported(network, samples)
    assert integer_layers(small) == {"dense0", "dense3", "dense4"}
    assert error(small, network, pictures(8, seed=1, shape=(1, 24))) < 0.08
    assert {layer.name for layer in report.layers[:2]} == {"dense1", "dense2"}
    assert report.layers[1].error > 0.3 > report.layers[2].error and report.layers[0].form == "8-bit weights"


def test_max_error_is_met_by_widening_only_some_layers():
    network, samples = classifier(), pictures(6)
    limit = 0.7 * reported(network, samples)[1].outputs[0].worst
    small, report = reported(network, samples, max_error=limit)
    assert report.outputs[0].worst <= limit and 0 < len(integer_layers(small)) < 5
    assert max(map(distance, answers(small, samples), answers(network, samples))) <= limit


def test_a_max_error_that_only_floats_meet_warns():
    network, samples = with_a_loud_channel()
    with pytest.warns(ArmliteWarning, match="too strict"):
        assert error(armlite.quantize(network, samples, max_error=1e-6), network, samples) < 1e-6


def test_the_report_is_of_samples_that_were_not_calibrated_on():
    network, samples = classifier(), pictures(11)
    samples[10] *= 5  # it is clipped only if it is held out
    small, report = reported(network, samples)
    errors = [error(small, network, [samples[index]]) for index in (2, 10)]
    assert (report.calibrated, report.held_out) == (9, 2) and errors[1] > 0.2
    assert (report.outputs[0].mean, report.outputs[0].worst) == pytest.approx((np.mean(errors), errors[1]), rel=1e-3)
    assert 0.25 < report.weight_bytes.after / report.weight_bytes.before < 0.3 and report.seconds.after > 0
    assert "2 samples that it was not calibrated on" in str(report)
    few, report = reported(network, samples[8:])
    assert "for a twin" in str(report) and report.outputs[0].mean > 0.2 > 4 * error(few, network, samples[10:])
    assert "the only sample" in str(reported(network, samples[:1])[1])


def test_a_choice_is_judged_by_what_it_is_made_from():
    network = classifier()
    network.outputs = {
        "best": network.apply(layers.ArgReduce(op="max", axis=1), network.outputs["scores"], name="pick")
    }
    report = reported(network, pictures(3))[1]
    assert [(each.name, each.is_picked) for each in report.outputs] == [
        ("best", True),
        ("pick (ArgReduce(max) input 0)", False),
    ]
    assert 0 < report.outputs[1].mean < 0.03


def test_the_ends_become_bytes_when_asked():
    network = classifier()
    small = armlite.quantize(network, pictures(6), input_type="uint8", output_type=np.int8)
    assert (small.inputs["image"].dtype, small.outputs["scores"].dtype) == (np.uint8, np.int8)
    assert error(small, network, pictures(3, seed=1)) < 0.03


def test_several_inputs_and_state():
    network, random = Network(), np.random.default_rng(0)
    total = network.state("total", np.zeros((1, 24), np.float32))
    x = network.add(network.input("a", (1, 24)), network.mul(network.input("b", (1, 24)), 0.5))
    following = network.tanh(network.fully_connected(network.concat([x, total], 1), trained(random, 24, 48)))
    network.update(total, following)
    network.output(network.fully_connected(following, trained(random, 8, 24)), "y")
    pairs = list(zip(pictures(12, 1, (1, 24)), pictures(12, 2, (1, 24))))
    small = armlite.quantize(network, pairs)
    assert len(integer_layers(small)) == 2 and len(small.states) == 1
    assert error(small, network, [{"a": b, "b": a} for a, b in pairs]) < 0.05


@pytest.mark.parametrize("kind", [layers.Conv2d, layers.TransposeConv2d])
def test_grouped_and_strided_convolutions_of_padded_and_resized_pictures(kind):
    network, random = Network(), np.random.default_rng(0)
    x = network.relu(network.conv2d(network.input("image", PICTURE), trained(random, 8, 1, 1, 3)))
    x = network.pad(x, [(0, 0), (1, 1), (2, 0), (0, 0)], mode="reflect")
    x = network.apply(layers.Resize(op="linear", sizes=(None, 20, 20, None)), x)
    weights = network.constant(trained(random, 6, 3, 3, 4))
    network.output(network.apply(kind(groups=2, strides=(2, 2)), x, weights), "y")
    small = armlite.quantize(network, pictures(4))
    assert len(small.layers) == 6 and error(small, network, pictures(2, seed=1)) < 0.04


def test_the_bodies_of_control_flow_get_8_bit_weights(tmp_path):
    random, network = np.random.default_rng(0), Network()
    branch = layers.If(then_body=dense(trained(random, 64, 64)), else_body=dense(trained(random, 64, 64)))
    network.output(network.apply(branch, network.input("flag", (), bool), network.input("x", (1, 64))), "y")
    samples = [{"flag": np.array(index % 2 == 0), "x": x} for index, x in enumerate(pictures(4, shape=(1, 64)))]
    small, report = reported(network, samples)
    assert report.weight_bytes.after < 0.3 * report.weight_bytes.before and 0 < report.layers[0].error < 0.02
    assert 0 < error(small, network, samples) < 0.02
    assert distance(in_onnxruntime(small, tmp_path / "if.onnx", samples[1]), answers(network, samples[1:2])) < 0.02


def test_a_model_with_noise_gets_its_weights_quantised_and_a_warning():
    network = dense(trained(np.random.default_rng(0), 24, 24))
    network.outputs["y"] = network.add(
        network.outputs["y"], network.apply(layers.Random(op="normal"), network.inputs["x"])
    )
    with pytest.warns(ArmliteWarning, match="random numbers"):
        small, report = reported(network, pictures(3, shape=(1, 24)))
    assert not integer_layers(small) and not report.outputs and report.layers[0].form == "8-bit weights"


@pytest.mark.parametrize(("bits", "most_size", "most_error"), [(8, 0.3, 0.01), (4, 0.2, 0.06)])
def test_weights_alone_need_no_samples_and_stay_tied(bits, most_size, most_error, tmp_path):
    network, ids = text_model(), [np.arange(300).reshape(2, -1)]
    small = armlite.quantize(network, weights=bits)
    assert 0 < error(small, network, ids) < most_error
    there = in_onnxruntime(small, tmp_path / "small.onnx", {"input_ids": ids[0]})
    assert distance(there, answers(network, ids)) < most_error
    armlite.save(network, tmp_path / "float.onnx")
    assert (tmp_path / "small.onnx").stat().st_size < most_size * (tmp_path / "float.onnx").stat().st_size


def test_4_bit_weights_are_rounded_to_suit_the_inputs():
    random = np.random.default_rng(0)
    network, mixing = dense(trained(random, 64, 800)), trained(random, 8, 800)
    network.inputs["x"].info = network.inputs["x"].info.with_shape((200, 800))
    network = network.specialise({})
    *samples, other = (x @ mixing for x in pictures(9, shape=(200, 8)))
    blind, informed = (error(armlite.quantize(network, each, weights=4), network, [other]) for each in (None, samples))
    assert informed < blind / 2 < 0.06


def test_the_errors_of_a_filter_cancel_with_no_samples():
    network = classifier()
    before, after = (each.layers for each in (network, armlite.quantize(network, weights=8)))
    weights, stored = before[0].inputs[1].value, after[0].inputs[0]
    steps = weights / np.array(stored.info.quantization.scale)[:, None, None, None]
    assert np.abs((stored.value - steps).sum(axis=(1, 2))).max() <= 0.501


def test_memory_does_not_grow_with_the_samples():
    network = dense(trained(np.random.default_rng(0), 8, 16))
    network.inputs["x"].info = network.inputs["x"].info.with_shape((2000, 16))
    network = network.specialise({})

    def peak(count):
        tracemalloc.start()
        armlite.quantize(network, (pictures(1, seed, (2000, 16))[0] for seed in range(count)))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(2)
    assert peak(400) < peak(4) + (2 << 20)  # they would take 49 MiB


def spoiled(value):
    samples = pictures(4)
    samples[3][0, 1, 2, 0] = value
    return samples


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (None, {}, "no samples.*weights=8"),
        ([], {}, "no samples"),
        (5, {}, "a folder, or an iterable"),
        ({"image": pictures(1)[0]}, {}, "put this dict in a list"),
        ([*pictures(1), pictures(1)[0][0]], {}, r"sample 1: input 'image' wants .*\(12, 12, 3\)"),
        ([np.zeros(PICTURE)], {}, "got float64"),
        ([{"picture": pictures(1)[0]}], {}, "sample 0: there is no input 'picture'"),
        (spoiled(np.nan), {}, "sample 3: input 'image' holds NaN"),
        (spoiled(-np.inf), {}, "holds infinity"),
        ([np.full(PICTURE, 3e38, np.float32)], {}, "the float model gives NaN or infinity"),
        ("nowhere", {}, "nowhere"),
        (pictures(1), {"max_error": 5}, "between 0 and 1"),
        (None, {"max_error": 0.1, "weights": 8}, "max_error needs samples"),
        (None, {"weights": 3}, "8 or 4"),
        (None, {"weights": 4, "block": 33}, "block must be one of"),
        (None, {"weights": 8, "input_type": "uint8"}, "stay float"),
        (pictures(1), {"output_type": "int16"}, "output_type must be"),
        (pictures(1), {"report": True}, "report must be a function"),
    ],
)
def test_bad_samples_and_options_are_explained(samples, options, message):
    with pytest.raises(ArmliteError, match=message):
        armlite.quantize(classifier(), samples, **options)


@pytest.mark.parametrize("options", [{"samples": pictures(1)}, {"weights": 8}, {"weights": 4}])
def test_a_quantised_model_is_refused(options, tmp_path):
    small = armlite.quantize(classifier(), **options)
    armlite.save(small, tmp_path / "small.onnx")
    for network in (small, armlite.load(tmp_path / "small.onnx")):
        with pytest.raises(ArmliteError, match="already quantised"):
            armlite.quantize(network, pictures(1))


def test_a_model_without_weights_is_refused():
    network = Network()
    network.output(network.tanh(network.input("x", (4,))))
    with pytest.raises(ArmliteError, match="nothing to quantise"):
        armlite.quantize(network, [np.ones(4, np.float32)])


def test_a_trained_classifier_keeps_its_answer_on_another_photo(models):
    network = armlite.load(models / "mobilenet_v1_025_224_f32.tflite")
    (image,) = network.inputs.values()
    *samples, other = (read_image(models / f"inputs/{name}.jpg", image.info) for name in ("cat", "coffee", "parrot"))
    small = armlite.quantize(network, samples + [sample[:, :, ::-1] for sample in samples])
    assert len(integer_layers(small)) > 24
    assert answers(small, [other]).argmax() == answers(network, [other]).argmax()
