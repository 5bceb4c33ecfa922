"""Fields are checked as pydantic checks them, whether or not it is imported."""

import enum
import functools
import pickle
from typing import Annotated

import numpy as np
import pydantic
import pytest

from armlite import ArmliteError, Network, Quantization, layers
from armlite.backends import LayerRegistry
from armlite.frozen import declared, describe, schemas
from armlite.sizes import Symbol

VALUES = [
    *(None, True, -2, 0, 4, 1 << 40, 2.0, 0.5, np.nan, np.inf, np.int8(3), np.float32(0.25), "3", "same", "max"),
    *([], [1, 2], (1.0, None), np.array([2, 3]), [[0, 1]], [(None, 2, 1)], "int8", Quantization(0.5), {"op": "tanh"}),
]


def outcome(check, given):
    try:
        return repr(check(given))
    except pydantic.ValidationError as error:
        return describe(error), [(each["loc"], each["msg"]) for each in error.errors()]


@pytest.mark.parametrize("kind", [*layers.TYPES.values(), layers.Activation], ids=lambda kind: kind.__name__)
def test_values_and_messages_are_those_of_a_pydantic_model(kind):
    own, model = schemas.checker(kind), schemas.by_pydantic(kind)
    assert isinstance(own.__self__, schemas.SchemaValidator)
    for given in ({name: value} for name in (*declared(kind), "unknown") for value in VALUES):
        assert outcome(own, given) == outcome(model, given)


def test_a_descriptor_is_an_immutable_value():
    pad = layers.Pad(pads=[[np.int64(1), 2.0]])
    assert repr(pad) == "Pad(pads=((1, 2),), mode='constant', value=None)"
    assert {pad, pickle.loads(pickle.dumps(pad)), pad.replace(mode="edge").replace(mode="constant")} == {pad}
    assert layers.Conv2d() != layers.Conv3d()
    with pytest.raises(AttributeError, match="use replace"):
        pad.mode = "edge"
    with pytest.raises(ArmliteError, match=r"invalid Pad: pads.0: Input should be greater than or equal to 0, got -1"):
        pad.replace(pads=[(-1, 0)])


def test_only_a_field_that_says_so_keeps_an_open_size():
    size = Symbol("n", 3).size
    assert layers.Broadcast(shape=(size, 2)).shape == (size, 2)
    assert layers.Concat(axis=1).symbols == set()


class Mode(enum.Enum):
    SOFT = "soft"


class Stranger(layers.Descriptor):
    amount: Annotated[float, pydantic.Field(gt=0)]
    steps: int = pydantic.Field(2, le=4)
    table: list[int] = []  # noqa: RUF012
    mode: Mode = Mode.SOFT
    activation: layers.Activation | None = None

    @pydantic.field_validator("steps")
    @classmethod
    def even(cls, steps):
        if steps % 2:
            raise ValueError("it must be even")
        return steps


def test_a_plugin_may_use_all_of_pydantic_in_its_fields():
    made = Stranger(amount=1, table=("3",), mode="soft", activation={"op": "tanh"})
    assert vars(made) == dict(amount=1.0, steps=2, table=[3], mode=Mode.SOFT, activation=layers.Activation(op="tanh"))  # noqa: C408
    assert Stranger(amount=1).table is not Stranger(amount=1).table


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"amount": 0}, "amount: .* greater than 0"), ({"steps": 6}, "steps: .* equal to 4"), ({"steps": 3}, "be even")],
)
def test_a_plugins_own_checks_are_made(fields, message):
    with pytest.raises(ArmliteError, match=f"invalid Stranger: .*{message}"):
        Stranger(**{"amount": 1, **fields})


def test_what_a_descriptor_caches_is_no_field():
    class Caching(layers.Descriptor):
        count: int

        @functools.cached_property
        def table(self):
            return np.arange(self.count)

    used = Caching(count=3)
    assert used.table is used.table
    assert {used, used.replace()} == {Caching(count=3)}


class Widen(layers.Descriptor):
    features: int
    gain: float = 1.0

    def infer(self, inputs):
        return [inputs[0].with_shape((self.features,))]


def test_a_field_takes_no_default_from_beyond_its_declaration():
    class Strict(Widen):
        gain: float

    class Preset(Widen):
        features = 8

    with pytest.raises(ArmliteError, match="features: Field required; gain: Field required"):
        Strict()
    assert vars(Preset()) == {"features": 8, "gain": 1.0}


def test_a_backend_takes_a_layer_with_a_field_called_features():
    net, registry = Network(), LayerRegistry()
    net.output(net.apply(Widen(features=3), net.input("x", (1,))))
    registry.register(Widen)(print)
    assert registry.refusal(*net.layers) is None
