"""Torch's private-use backend, with kernels that check the devices and then run on the host."""

from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils import backend_registration

from subnetlap.support import devices
from tests.helpers.second_device import meter
from tests.helpers.second_device.cells import CELLS
from tests.helpers.second_device.storage import (
    DESCRIPTION_ONLY,
    HOST,
    follow_resize,
    on_device,
    on_host,
)

NAME = "second"
FIRST, OTHER = f"{NAME}:0", f"{NAME}:1"  # like two CUDA cards
NO_FLOAT64 = f"{NAME}:2"  # like Apple's MPS

# Whole on a real device, though torch could also build them from others.
_WHOLE = {"copy_", "convolution", "convolution_backward", "_efficientzerotensor", *CELLS}
_NO_KERNEL = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
# Their result is a number, has a size that depends on values, or is checked on the host.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_linalg_eigh"}
_WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_svd"}
_INDEXING = {"index", "_index_put_impl_"}  # these take their indices from the host too


class _DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.second` offers. The devices draw from the host's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device=None):
        return meter.free_bytes(), None

    def memory_allocated(self, device=None):
        return 0

    memory_reserved = memory_allocated

    def device(self, index):
        return nullcontext()

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


@cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    _run_backward_passes_in_the_calling_thread()
    devices.QUEUES_COPIES.add(NAME)
    _keep_the_index_in_new_tensor()
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if space != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(full_name, "CPU") or (name in _WHOLE and not overload):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, _kernel_for(op, name), "PrivateUse1")
    return library  # its kernels last as long as it does


def _run_backward_passes_in_the_calling_thread():
    """Autograd starts a thread for one device only, and `inference_mode` resets its switch."""
    single = torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = single(torch.autograd._engine_run_backward)


def _keep_the_index_in_new_tensor():
    """It takes the index from the current device, which a backend in Python cannot set."""
    plain = Tensor.new_tensor

    def new_tensor(self, data, **options):
        return plain(self, data, **{"device": self.device} | options)

    Tensor.new_tensor = new_tensor


def _kernel_for(op, name):
    if name == "set_" or any(
        r.alias_info and not r.alias_info.is_write for r in op._schema.returns
    ):
        return partial(op.redispatch, DESCRIPTION_ONLY)
    if name == "_efficientzerotensor":
        return torch.zeros
    return partial(_run, op, name)


def _run(op, name, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        tensors = [each for each in _flat([*args, *kwargs.values()]) if isinstance(each, Tensor)]
        device = kwargs.get("device") or next(t.device for t in tensors if not t.is_cpu)
        device = torch.device(device.type, device.index or 0)
        if name == "copy_":
            _check_copy(*args)
        else:
            _check_devices(name, tensors)
        if name not in _NO_KERNEL:
            meter.launch(name)

        views = {id(tensor): tensor if tensor.is_cpu else on_host(tensor) for tensor in tensors}
        args = _with_tensors_for_numbers(op, name, _mapped(lambda t: views[id(t)], args))
        kwargs = {key: _mapped(lambda t: views[id(t)], value) for key, value in kwargs.items()}
        kwargs |= {"device": HOST} if "device" in kwargs else {}
        result = CELLS.get(name, op)(*_shuffled(name, args), **kwargs)

        originals = {id(views[id(tensor)]): tensor for tensor in tensors}

        def returned(value):
            if id(value) not in originals:
                _check_dtype(value, device)
                return on_device(value, device)
            if not originals[id(value)].is_cpu:
                follow_resize(originals[id(value)], value)
            return originals[id(value)]

        return _mapped(returned, result)


def _check_devices(name, tensors):
    """As on CUDA, a host's tensor with no axes counts as a number."""
    if name in _INDEXING:
        indices = [each for each in tensors[1:] if not each.is_floating_point()]
        if not tensors[0].is_cpu and any(each.is_cpu and each.ndim for each in indices):
            meter.wait(f"{name} with the host's indices")
            tensors = [t for t in tensors if not (t.is_cpu and any(t is i for i in indices))]
        if any(each.dtype == torch.bool and not each.is_cpu for each in indices[:1]):
            meter.wait(f"{name} with a mask")
    found = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(found) > 1:
        names = " and ".join(sorted(map(str, found)))
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}, got {names}")
    for tensor in tensors:
        for device in found:
            _check_dtype(tensor, device)
    if name in _WAITING:
        meter.wait(name)


def _check_copy(target, source, non_blocking=False):
    """On MPS, a copy that changes the device and casts to float64 can write nothing at all."""
    ends = {str(target.device), str(source.device)}
    if NO_FLOAT64 in ends and torch.float64 in (target.dtype, source.dtype):
        raise TypeError("One copy both moves and casts float64, which the device does not have.")
    if target.is_cpu or (source.is_cpu and source.ndim and not non_blocking):
        meter.wait("copy to the host" if target.is_cpu else "blocking copy")


def _check_dtype(tensor, device):
    if tensor.dtype in (torch.float64, torch.complex128) and str(device) == NO_FLOAT64:
        raise TypeError(f"Cannot convert a tensor on {device} to float64, which it does not have.")


def _shuffled(name, args):
    """`index_add`'s terms in a new order, if sums are to be unordered."""
    if name not in ("index_add", "index_add_"):
        return args
    total, axis, index, terms = args
    order = meter.order_of_terms(len(index))
    return args if order is None else (total, axis, index[order], terms.index_select(axis, order))


def _with_tensors_for_numbers(op, name, args):
    """Torch hands its scalar tensors to a Python kernel as numbers, which few ops take back."""
    if torch._C._should_allow_numbers_as_tensors(name):
        return args
    return [
        torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device=HOST)
        if type(value) in (bool, int, float) and isinstance(formal.type, torch.TensorType)
        else value
        for value, formal in zip(args, op._schema.arguments, strict=False)
    ]


def _flat(values):
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else [value]


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(function, v) for v in value)
    return function(value) if isinstance(value, Tensor) else value
