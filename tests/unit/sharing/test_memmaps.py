"""A memmap travels as its file, where that holds what the array shows."""

import os

import numpy as np
import pytest

from xla_magics.sharing.values.pickling import Pickler, load

VALUES = np.arange(200_000.0).reshape(500, 400)


def sent(value):
    """The copy, and the bytes that carried it."""
    pickler = Pickler(share_buffers=True)
    pickler.dump(value)
    copy = load(pickler.file.getvalue(), {}.get, pickler.buffers)
    return copy, pickler.file.tell() + sum(map(len, pickler.buffers))


@pytest.fixture(params=["C", "F"])
def path(tmp_path, request):
    np.save(tmp_path / "x.npy", VALUES.copy(request.param))
    return tmp_path / "x.npy"


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[7:], lambda x: x[::-2, 5], np.transpose, np.asarray]
)
def test_any_view_reads_and_writes_the_file(path, view):
    original = view(np.load(path, mmap_mode="r+"))
    copy, size = sent(original)
    assert size < 1000 and type(copy) is type(original) and np.array_equal(copy, view(VALUES))
    copy[3] = -1
    if type(copy) is np.memmap:
        copy.flush()
    assert (view(np.load(path))[3] == -1).all()


def test_a_new_file_is_not_emptied_again(tmp_path):
    original = np.memmap(tmp_path / "x", "int32", "w+", shape=4)
    original[:] = 5
    assert sent(original)[0].tolist() == [5] * 4


def test_a_read_only_file_stays_so(path):
    assert not sent(np.load(path, mmap_mode="r")[1:])[0].flags.writeable


def test_edits_that_are_not_in_the_file_travel(path):
    private = np.load(path, mmap_mode="c")
    private[0, 0] = -1
    assert sent(private)[0][0, 0] == -1
    assert np.array_equal(sent(np.load(path, mmap_mode="r")[[2, 1]])[0], VALUES[[2, 1]])


@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_values_of_a_deleted_file_travel(path, is_replaced):
    original = np.load(path, mmap_mode="r")
    os.remove(path)
    if is_replaced:
        np.save(path, -VALUES)
    assert np.array_equal(sent(original)[0], VALUES)
    assert np.array_equal(sent(original[3:, 1])[0], VALUES[3:, 1])
