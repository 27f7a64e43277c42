"""A pretend GPU for any build of torch: real values, a GPU's refusals, and a log of its waits.

    def test_something(device):  # The fixture: pretend CUDA and MPS, and any real one.
        buffer = gr.ReplayBuffer(10, device=device)
        with watch() as seen:
            buffer.sample(4)
        assert not seen.waits

It refuses what a GPU does: operands on different devices, conversion to NumPy, use after a fork,
and float64 on MPS. It cannot show races, speed, or which dtypes a device's kernels lack, and it
does not work with `torch.compile` or `torch.nn.Module`.
"""

import contextlib
import functools
import os
import sys
import threading
import traceback
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_REAL = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
DEVICES = ["pretend-cuda", "pretend-mps", *(kind for kind, is_there in _REAL.items() if is_there)]

_HOST = torch.device("cpu")
_FACTORIES = (
    *("empty", "zeros", "ones", "full", "arange", "linspace", "eye"),
    *("rand", "randn", "randint", "randperm", "empty_like", "zeros_like", "ones_like", "full_like"),
)
_READ_BACK = {
    *("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"),
    *("__repr__", "__format__", "__contains__"),
}
_INDEXING = {"__getitem__", "__setitem__"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_real_to = torch.Tensor.to
_unchecked = torch._C.DisableTorchFunctionSubclass


@dataclass
class Seen:
    """What happened on the device. Waits and uploads read "operation at file:line"."""

    waits: list = field(default_factory=list)  # The host stood still until the device caught up.
    uploads: list = field(default_factory=list)  # Copies from the host, blocking or not.
    threads: set = field(default_factory=set)  # The names of those that used the device.
    streams: set = field(default_factory=set)  # Those that were given work.


@contextlib.contextmanager
def watch():
    """Log the block's use of the device, on all threads. Real CUDA gives only waits; MPS none."""
    seen = Seen()
    if _machine is not None:
        _machine.logs.append(seen)
        try:
            yield seen
        finally:
            _machine.logs.pop()
    elif _REAL["cuda"]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield seen
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs = (one for one in caught if "synchronizing CUDA" in str(one.message))
        seen.waits += [f"a wait at {one.filename}:{one.lineno}" for one in syncs]
    else:
        yield seen


@contextlib.contextmanager
def using(name):
    """The torch device for one of `DEVICES`."""
    if name.startswith("pretend-"):
        with pretend(name.removeprefix("pretend-")) as device:
            yield device
    else:
        yield torch.empty(0, device=name).device


@contextlib.contextmanager
def pretend(kind="cuda"):
    """Make "cuda" or "mps" available, on every thread. Gives its first device."""
    global _machine
    patches = [
        *((torch, name, _factory(getattr(torch, name))) for name in _FACTORIES),
        (torch, "tensor", _from_data(torch.tensor, copy=True)),
        (torch, "as_tensor", _from_data(torch.as_tensor, copy=False)),
        (torch.Tensor, "to", _to),
        (torch.Tensor, "pin_memory", lambda tensor: _pinned(tensor.clone())),
        (torch.Tensor, "record_stream", _record_stream),
        (torch.cuda, "is_available", lambda: kind == "cuda"),
        (torch.backends.mps, "is_available", lambda: kind == "mps"),
        (torch.cuda, "set_device", _set_device),
        (torch.cuda, "current_device", lambda: _machine.current.index),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "current_stream", _current_stream),
        (torch.cuda, "stream", _on_stream),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        _machine = _Machine(kind)
        try:
            yield torch.device(kind, 0)
        finally:
            _machine = None


class _Current(threading.local):
    """As in CUDA, a new thread starts on the first device and its default stream."""

    index, stream = 0, None


class _Machine:
    def __init__(self, kind):
        self.kind, self.process = kind, os.getpid()
        self.current, self.default_streams, self.logs = _Current(), {}, []


_machine = None


# Streams run nothing in parallel. They only note who waited for whom.


class Stream:
    def __init__(self, device="cuda"):
        self.device, self.waited_for = _resolved(device), []

    def wait_stream(self, other):
        self.waited_for.append(other)


def _record_stream(tensor, stream):
    vars(tensor).setdefault("recorded_streams", []).append(stream)


def _set_device(device):
    _machine.current.index = _resolved(device).index


def _current_stream(device=None):
    device, chosen = _resolved(_machine.kind if device is None else device), _machine.current.stream
    if chosen is not None and chosen.device == device:
        return chosen
    return _machine.default_streams.setdefault(device, Stream(device))


@contextlib.contextmanager
def _on_stream(stream):
    current = _machine.current
    before, current.index, current.stream = (
        (current.index, current.stream),
        stream.device.index,
        stream,
    )
    try:
        yield
    finally:
        current.index, current.stream = before


# Tensors


class OnDevice(torch.Tensor):
    """A host tensor that says that it is on the device `place`."""

    place: torch.device

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        with _unchecked():
            if name == "__get__":
                return _attribute(args[0], function.__self__.__name__, function)
            if name in ("__len__", "__hash__", "__set__", "size", "dim", "numel", "element_size"):
                return function(*args, **kwargs)
            if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
                raise TypeError(f"can't convert {args[0].place} device type tensor to numpy")
            if name in _READ_BACK:
                _use(args[0].place)
                _note("waits", name)
                return function(args[0].as_subclass(torch.Tensor).clone(), *args[1:], **kwargs)
            if name == "cpu":
                return _to(args[0], _HOST)
            if name == "new_tensor":
                return torch.tensor(
                    args[1], **{"dtype": args[0].dtype, "device": args[0].place} | kwargs
                )
            if name == "copy_":
                _note_copy(args[1], _place_of(args[0]), kwargs.get("non_blocking", any(args[2:])))
                return function(*args, **kwargs)
            place = _common_place(name, args, kwargs)
            if kwargs.get("device") is not None:
                place, kwargs["device"] = _resolved(kwargs["device"]), _HOST
            with _HiddenWaits():
                result = function(*args, **kwargs)
            return _placed(result, place)


def _attribute(tensor, name, get):
    if name == "device":
        return tensor.place
    if name in ("is_cpu", "is_cuda", "is_mps"):
        return name == f"is_{tensor.place.type}"
    value = get(tensor)
    return _placed(value, tensor.place) if torch.is_tensor(value) else value


def _common_place(name, args, kwargs):
    """The operands' device. Only an index, or a single number, may come from the host."""
    if name in _INDEXING:
        _check_index(args[0], args[1], args[2:])
        args = args[0], *args[2:]
    tensors = [one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)]
    places = {_place_of(one) for one in tensors if one.ndim or isinstance(one, OnDevice)}
    if len(places) > 1:
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, not {places}")
    return places.pop() if places else _HOST


def _check_index(tensor, index, assigned):
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [one for one in parts if isinstance(one, list) or getattr(one, "ndim", 0)]
    for array in arrays:
        if not isinstance(array, OnDevice):
            _note_upload("an index from the host", blocks=True)
        elif array.place != _place_of(tensor):
            raise RuntimeError("indices should be either on cpu or on the indexed tensor's device")
    is_number = assigned and not isinstance(assigned[0], OnDevice)
    if arrays and is_number and not _is_one_mask(arrays):
        _note_upload("a number assigned by index", blocks=True)


def _is_one_mask(indices):
    """Assigning a host number through one mask is a `masked_fill_`, which does not wait."""
    return len(indices) == 1 and getattr(indices[0], "dtype", None) in (torch.bool, np.dtype(bool))


class _HiddenWaits(TorchDispatchMode):
    """Finds operations whose shape or result the host must read: `nonzero`, masks, `unique`..."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__.strip("_")
        if name in ("index", "index_put", "index_put_impl"):
            indices = [index for index in args[1] if index is not None]
            is_fill = (
                name != "index" and _is_one_mask(indices) and not isinstance(args[2], OnDevice)
            )
            waits = not is_fill and any(index.dtype == torch.bool for index in indices)
        elif name in ("masked_fill", "index_fill"):
            waits = isinstance(args[-1], OnDevice)  # These read their value back.
        elif name == "local_scalar_dense":
            waits = isinstance(args[0], OnDevice)
        else:
            waits = _DATA_DEPENDENT.intersection(operation.tags) and not kwargs.get("output_size")
        if waits:
            _note("waits", name)
        return operation(*args, **kwargs)


def _place_of(tensor):
    return tensor.place if isinstance(tensor, OnDevice) else _HOST


def _resolved(device):
    device = (
        torch.device(_machine.kind, device) if isinstance(device, int) else torch.device(device)
    )
    if device.type == _machine.kind and device.index is None:
        return torch.device(device.type, _machine.current.index)
    return device


def _placed(result, place):
    """Mark every tensor in a result as being on this device."""
    if place.type not in _REAL:
        return result
    _use(place)

    def mark(tensor):
        if not torch.is_tensor(tensor) or isinstance(tensor, OnDevice):
            return tensor
        if place.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        tensor = tensor.as_subclass(OnDevice)
        tensor.place = place
        return tensor

    return mark(result) if torch.is_tensor(result) else tree_map(mark, result)


def _use(place):
    if _machine is None:  # A test's report may print a tensor after its fixture has ended.
        return
    if _machine.process != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    for seen in _machine.logs:
        seen.threads.add(threading.current_thread().name)
        seen.streams.add(_current_stream(place))


# Making and moving tensors


def _is_pretend(device):
    return device is not None and _resolved(device).type == _machine.kind


def _factory(make):
    @functools.wraps(make)
    def made(*args, device=None, pin_memory=False, **kwargs):
        if not _is_pretend(device):
            tensor = make(*args, device=device, **kwargs)
            return _pinned(tensor) if pin_memory else tensor
        with _unchecked(), _HiddenWaits():
            tensor = make(*args, **kwargs)
        return _placed(tensor, _resolved(device))

    return made


def _from_data(make, copy):
    @functools.wraps(make)
    def made(data, dtype=None, device=None, **kwargs):
        if isinstance(data, OnDevice):
            return _to(
                data, data.place if device is None else device, dtype or data.dtype, copy=copy
            )
        if not _is_pretend(device):
            return make(data, dtype=dtype, device=device, **kwargs)
        return _to(make(data, dtype=dtype, **kwargs), device)

    return made


def _to(tensor, *args, copy=False, **kwargs):
    source = _place_of(tensor)
    with _unchecked():
        if args and torch.is_tensor(args[0]):
            args = _place_of(args[0]), args[0].dtype, *args[1:]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if source == _HOST and not _is_pretend(device):
            return _real_to(tensor, *args, copy=copy, **kwargs)
        target = source if device is None else _resolved(device)
        _note_copy(tensor, target, non_blocking)
        return _placed(_real_to(tensor, dtype=dtype, copy=copy or source != target), target)


def _pinned(tensor):
    tensor.untyped_storage().is_pretend_pinned = True
    return tensor


def _note_copy(tensor, target, non_blocking):
    source = _place_of(tensor)
    if source == _HOST != target:
        # CUDA copies in the background only from pinned memory.
        is_pinned = hasattr(tensor.untyped_storage(), "is_pretend_pinned")
        _note_upload("a copy from the host", not (non_blocking and is_pinned))
    elif source != _HOST == target:
        _note("waits", "a copy to the host")
    for place in {source, target} - {_HOST}:
        _use(place)


def _note_upload(what, blocks):
    _note("uploads", what)
    if blocks:
        _note("waits", what)


def _note(kind, what):
    if _machine is None or not _machine.logs:
        return
    inside = __file__, os.path.dirname(torch.__file__)
    callers = (
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())
    )
    file, line = next(caller for caller in callers if not caller[0].startswith(inside))
    for seen in _machine.logs:
        getattr(seen, kind).append(f"{what} at {os.path.basename(file)}:{line}")
