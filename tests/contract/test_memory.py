"""Backends own their memory: copies between domains, and arenas planned from lifetimes."""

import itertools
import random

import numpy as np
import pytest

from armlite import Network, layers, optimize
from armlite.backends import Block, plan_arena
from armlite.testing import check_backend
from support.toys import SHAPE, PlanarMemory, assert_right, chain, named, random_graph, sine, toy


def moves(model, network, *memories):
    for memory in memories:
        memory.moves.clear()
    assert_right(model, network)
    return [(memory.moves.count("write"), memory.moves.count("read")) for memory in memories]


def test_a_subgraph_is_copied_into_and_out_of_once():
    memory, network = PlanarMemory("device"), chain("a", "b", "c")
    model = optimize(network, [toy("toy", memory=memory)])
    assert moves(model, network, memory) == [(1, 1)]
    assert "No copies" not in model.explain()


def test_a_tensor_is_copied_once_for_each_destination():
    network = Network()
    y = source = sine(network, network.input("x", SHAPE), "source")
    for name in ("far0", "host0", "far1", "host1"):  # each is a subgraph of its own, and reads the source
        y = network.apply(layers.Elementwise(op="atan2"), y, source, name=name)
    network.output(y)
    network.output(source)
    near, far = PlanarMemory("near"), PlanarMemory("far")
    model = optimize(network, [toy("near", named("source"), near), toy("far", named("far0", "far1"), far)])
    assert moves(model, network, near, far) == [(1, 1), (2, 2)]


def test_backends_with_one_memory_share_buffers():
    memory, network = PlanarMemory("device"), chain("a", "b", "c")
    model = optimize(network, [toy("odd", named("b"), memory), toy("even", memory=memory)])
    assert moves(model, network, memory) == [(1, 1)]
    assert "No copies" in optimize(network, [toy("odd", named("b")), toy("even")]).explain()


def test_an_input_that_only_a_device_reads_goes_there_without_a_copy_on_the_host():
    class Watched(PlanarMemory):
        def write(self, buffer, info, array):
            assert array.flags.c_contiguous
            written.append(array)
            super().write(buffer, info, array)

    written, network = [], Network()
    sent, shared = network.input("sent", SHAPE), network.input("shared", SHAPE)
    far = network.apply(layers.Elementwise(op="atan2"), sent, shared, name="far")
    network.output(network.apply(layers.Elementwise(op="atan2"), far, shared, name="near"))
    model = optimize(network, [toy("far", named("far"), Watched("device"))])
    arrays = list(np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32))
    assert_right(model, network, seed=1)
    for given in ([np.asfortranarray(array) for array in arrays], arrays):
        written.clear()
        np.testing.assert_array_equal(model.run(*given)["near"], network.evaluate(*arrays)[0])
    assert [array is given for array, given in zip(written, arrays, strict=True)] == [True, False]


def test_constants_are_not_copied_at_run_time():
    network, memory = Network(), PlanarMemory("device")
    network.output(network.sub(network.input("x", SHAPE), np.ones(SHAPE, np.float32)))
    assert moves(optimize(network, [toy("toy", memory=memory)]), network, memory) == [(1, 1)]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "int64", "float64", "complex64"])
def test_read_out_is_dense_for_every_rank_and_type(dtype):
    backend = toy("toy", memory=PlanarMemory("device"))
    for shape in [(), (0, 3), *((2, 3, 1, 2, 3, 2, 1, 2)[:rank] for rank in range(1, 9))]:
        network = Network()
        mask, x = network.input("mask", shape, "bool"), network.input("x", shape, dtype)
        network.output(network.apply(layers.Select(), mask, x, network.constant(np.zeros((), dtype))))
        values = (np.arange(np.prod(shape)) % 7).astype(dtype).reshape(shape)
        (result,) = optimize(network, [backend], fallback=False).run(np.ones(shape, bool), values).values()
        assert result.flags.c_contiguous and result.dtype == dtype
        np.testing.assert_array_equal(result, values, strict=True)


def test_the_arena_does_not_grow_with_the_length_of_a_chain():
    def arena_bytes(length):
        memory, names = PlanarMemory("device"), [f"n{index}" for index in range(length)]
        network = chain(*names)
        assert_right(optimize(network, [toy("odd", named(*names[::2]), memory), toy("even", memory=memory)]), network)
        (size,) = memory.arenas
        return size

    assert arena_bytes(40) == arena_bytes(4)


def test_memory_is_allocated_once_and_results_outlive_later_runs():
    memory, network = PlanarMemory("device"), random_graph(0)
    model = optimize(network, [toy("toy", memory=memory)])
    first = model.run(model.sample_inputs(0))
    kept = {name: array.copy() for name, array in first.items()}
    model.run(model.sample_inputs(1))
    np.testing.assert_equal(first, kept)
    assert len(memory.arenas) == 1


def test_state_is_carried_through_device_memory():
    network = Network()
    total = network.state("total", np.zeros(3, np.float32))
    updated = network.add(total, network.input("x", (3,)))
    network.update(total, updated)
    network.output(updated, "sum")
    model, x = optimize(network, [toy("toy", memory=PlanarMemory("device"))], fallback=False), np.float32([1, 2, 3])
    assert [model.run(x)["sum"].tolist() for _ in range(3)] == [[1, 2, 3], [2, 4, 6], [3, 6, 9]]
    model.reset_state()
    assert model.run(x)["sum"].tolist() == [1, 2, 3]


def test_the_kit_checks_a_backend_with_memory_of_its_own():
    types = ["Transpose", "Conv2d", "graph"]
    check_backend(toy("toy", memory=PlanarMemory("device")), types=types, cases=3).raise_for_failures()

    class Unpermuted(PlanarMemory):
        def read(self, buffer, info, array):
            array[...] = self.load(buffer, info).T.reshape(info.sizes)

    assert check_backend(toy("toy", memory=Unpermuted("device")), types=types, cases=3).failures


@pytest.mark.parametrize("seed", range(10))
def test_blocks_that_are_alive_together_never_overlap(seed):
    rng, blocks = random.Random(seed), {}
    for key in range(120):
        first = rng.randrange(100)
        blocks[key] = Block(rng.choice([0, 1, 63, 64, 65, 1000, 5000]), first, first + rng.choice([0, 1, 3, 17, 60]))
    offsets, size = plan_arena(blocks, 32)
    assert all(offsets[key] % 32 == 0 and offsets[key] + block.size <= size for key, block in blocks.items())
    for (a, one), (b, other) in itertools.combinations(blocks.items(), 2):
        if one.size and other.size and one.first <= other.last and other.first <= one.last:
            assert offsets[a] + one.size <= offsets[b] or offsets[b] + other.size <= offsets[a]
    peak = max(sum(block.size for block in blocks.values() if block.first <= t <= block.last) for t in range(160))
    assert size <= 1.3 * peak


def test_thousands_of_blocks_alive_together_neither_overlap_nor_stop_sharing():
    rng = random.Random(0)
    blocks = [Block(rng.choice([32, 64, 96]), first, first + rng.randrange(1500)) for first in range(6000)]
    offsets, size = plan_arena(dict(enumerate(blocks)), 32)
    busy_until = np.full(size, -1)
    for key, block in enumerate(blocks):
        cells = busy_until[offsets[key] : offsets[key] + block.size]
        assert len(cells) == block.size and cells.max() < block.first
        cells[:] = block.last
    assert size < sum(block.size for block in blocks) / 4
