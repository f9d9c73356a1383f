"""Values that change in place and have no fields to follow: how to tell, read and refill them."""

import collections
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves

from xla_magics.base.type_checks import is_kind
from xla_magics.integrations.registry import library_of_table
from xla_magics.sharing.values import arrays, buffers
from xla_magics.sharing.values.identity import global_generator
from xla_magics.sharing.values.pickling import digest_of, digest_of_plain_data
from xla_magics.training.checkpoint import optimizers
from xla_magics.training.checkpoint.carried import fields
from xla_magics.training.checkpoint.randomness import GENERATORS

# Gives a value that differs after any write to a tensor on the XLA device.
DeviceMark = Callable[[torch.Tensor], Hashable]


def stamp_of(value: Any, device_mark: DeviceMark) -> Hashable:
    """A stamp that differs once a value's contents have changed. None if it has no contents."""
    if is_kind(value, torch.Tensor):
        if value.is_xla:
            return device_mark(value)
        on_host = value.detach() if value.is_meta else value.detach().cpu()
        # A write through `.data`, as an EMA's often is, leaves the version as it was.
        return arrays.digest(on_host) if arrays.is_dense(on_host) else arrays.version(value)
    if is_kind(value, numpy.ndarray):
        if is_kind(value, numpy.memmap):  # its file keeps it
            return None
        return _stamp_of_items(value.tolist()) if value.dtype.hasobject else arrays.digest(value)
    if library := library_of_table(value):
        columns = [column for _, column in library.columns(value)]
        return tuple(_stamp_of_column(column) for column in (value.index, *columns))
    if fields.is_bulk(value):
        return _stamp_of_items(fields.members_of(value))
    if fields.has_state_dict(value) or _is_own_generator(value):
        leaves = tree_leaves(contents_of(value))
        return tuple(stamp_of(leaf, device_mark) or repr(leaf) for leaf in leaves)
    return None


def _stamp_of_column(column: Any) -> Hashable:
    if not isinstance(column.dtype, numpy.dtype):
        return column.name, digest_of(column.array)
    # For objects the bytes are their addresses, which are far quicker to hash than their texts.
    return column.name, buffers.digest(column.to_numpy().tobytes())


def contents_of(value: Any) -> Any:
    """What `refill` needs to give another value of this kind the same contents."""
    if fields.is_sequence(value):
        return fields.members_of(value)
    if fields.has_state_dict(value):
        return value.state_dict()
    if is_kind(value, numpy.random.Generator):
        return value.bit_generator.state
    if is_kind(value, random.Random):
        return [*value.getstate()]
    if is_kind(value, numpy.random.RandomState):
        return value.get_state(legacy=False)
    if is_kind(value, torch.Generator):
        return value.get_state()
    return value


def refill(value: Any, contents: Any) -> None:
    """Give a value these contents in place. Raises ValueError if they do not fit it."""
    if is_kind(value, fields.ARRAYS):
        _refill_array(value, contents)
    elif library := library_of_table(value):
        library.overwrite(value, contents)
    elif is_kind(value, (dict, list, collections.deque, set)):
        refill_container(value, contents)
    elif fields.has_state_dict(value):
        optimizers.load_state_dict(value, contents)
    elif is_kind(value, numpy.random.Generator):
        value.bit_generator.state = contents
    elif is_kind(value, random.Random):
        value.setstate(tuple(contents))
    else:
        value.set_state(contents.clone() if torch.is_tensor(contents) else contents)


def refill_container(container: Any, members: list[Any]) -> None:
    """Replace a container's members. A dict's are its keys and values in turn."""
    container.clear()
    if is_kind(container, dict):
        for key, member in zip(members[::2], members[1::2], strict=True):
            container[key] = member
    elif is_kind(container, set):
        container.update(members)
    else:
        container.extend(members)


def _refill_array(array: Any, contents: Any) -> None:
    if tuple(array.shape) != tuple(contents.shape):
        raise ValueError(f"its shape was {list(contents.shape)}, and is now {list(array.shape)}")
    if stamp_of(array, id) == stamp_of(contents, id):  # no write, since it may be read-only
        return
    if is_kind(array, torch.Tensor):
        with torch.no_grad():
            array.copy_(contents)
    else:
        array[...] = contents


def _is_own_generator(value: object) -> bool:
    """Whether a value is a random generator with a state, and not a global one."""
    is_stateless = is_kind(value, random.SystemRandom)
    return is_kind(value, GENERATORS) and not (is_stateless or global_generator(value))


def _stamp_of_items(items: Any) -> Hashable:
    """A digest of the items if they are plain data, and else a hash of their addresses."""
    items = items if type(items) is list else [items]
    return digest_of_plain_data(items) or hash(tuple(map(id, items)))
