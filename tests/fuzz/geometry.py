"""Layers with hostile sizes, strides, pads and axes. Most damaged files are refused before they reach a kernel."""

import armlite
from armlite.testing import CASE_TYPES, make_case
from armlite.testing.draw import Draw
from tests.fuzz.mutations import hostile_integer

LAYER_TYPES = [name for name in CASE_TYPES if not name.islower() and name not in ("If", "While")]


def _changed(value, rng):
    """The same nest of tuples, with another number somewhere in it."""
    if isinstance(value, tuple):
        at = rng.randrange(len(value))
        return (*value[:at], _changed(value[at], rng), *value[at + 1 :])
    return hostile_integer(rng, value if isinstance(value, int) else 0)


def _has_numbers(value):
    return type(value) is int or (
        isinstance(value, tuple) and value and all(v is None or _has_numbers(v) for v in value)
    )


def hostile_layer(rng):
    """A network of one layer, and inputs for it. Raises `ArmliteError` if validation refuses the layer."""
    case = make_case(
        rng.choice(LAYER_TYPES + ["Conv2d", "DepthwiseConv2d", "Pool2d", "TransposeConv2d"] * 4), rng.randrange(1000)
    )
    (layer,) = case.network.layers
    fields, infos = dict(vars(layer.descriptor)), layer.input_infos
    for _ in range(rng.choice((1, 1, 2, 3))):
        names = [name for name, value in fields.items() if _has_numbers(value)]
        if names and rng.random() < 0.6:
            name = rng.choice(names)
            fields[name] = _changed(fields[name], rng)
        elif sizes := rng.choice(infos).shape:
            new = hostile_integer(rng, old := rng.choice(sizes))
            infos = [info.with_shape([new if size == old else size for size in info.shape]) for info in infos]
    network, draw, operands, inputs = armlite.Network(), Draw("geometry", rng.randrange(1000)), [], {}
    for place, (tensor, info) in enumerate(zip(layer.inputs, infos)):
        armlite.limits.check("tensor_bytes", info.extent, "an input")
        value = case.inputs.get(tensor.name, tensor.value) if info == tensor.info else draw.fill(info, 0.3)
        if tensor.value is None:
            operands.append(network.input(f"x{place}", info))
            inputs[f"x{place}"] = value
        else:
            operands.append(network.constant(value, info.quantization))
    declared = [info.replace(ranked=False) for info in layer.output_infos] if infos[0].quantization else None
    declared = declared if len(layer.outputs) == 1 else None
    for output in network.apply_all(layer.descriptor.replace(**fields), *operands, outputs=declared):
        network.output(output)
    return network, inputs
