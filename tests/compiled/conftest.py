import itertools

import pytest

import armlite


@pytest.fixture
def write(tmp_path):
    """Compiles a network, and gives the path."""
    names = itertools.count()

    def write(network, *arguments, **keywords):
        armlite.compile(network, path := tmp_path / f"{next(names)}.armlite", *arguments, **keywords)
        return path

    return write


@pytest.fixture
def compiled(write):
    return lambda network, threads=None, **keywords: armlite.load_compiled(write(network, **keywords), threads)
