"""Two views of the same bytes: a tensor that says it is on a device, and one on the host."""

import ctypes

import torch
from torch._C import DispatchKey, DispatchKeySet

from tests.helpers.second_device import meter

HOST = torch.device("cpu")
# The CPU's kernels for views and `set_` only edit a tensor's description, so they serve any device.
DESCRIPTION_ONLY = DispatchKeySet(DispatchKey.CPU)

_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as its private-use backend
_SET = torch.ops.aten.set_.source_Storage_storage_offset


class _DLTensorHead(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("type", ctypes.c_int32), ("index", ctypes.c_int32)]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def on_host(tensor):
    """The host's view of a device's tensor. Writing to one changes both."""
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    memory = tensor.untyped_storage().on_host
    view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def on_device(tensor, device):
    """Hands a new tensor of the host's over to the device."""
    if tensor.layout != torch.strided:
        raise NotImplementedError("The second device has no sparse tensors.")
    memory = tensor.untyped_storage()
    if not memory.nbytes():  # DLPack wants an address
        memory = torch.UntypedStorage(tensor.element_size(), device=HOST)
    capsule = torch.to_dlpack(torch.empty(0, dtype=tensor.dtype, device=HOST).set_(memory))
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.type, head.index = _EXTENSION_DEVICE, device.index
    result = torch.from_dlpack(capsule)
    result.untyped_storage().on_host = memory
    meter.allocate(result.untyped_storage())
    return _described_like(result, result.untyped_storage(), tensor)


def follow_resize(tensor, view):
    """After an operation on `view`, which may have reshaped it or moved it to a larger block."""
    storage = tensor.untyped_storage()
    if view.untyped_storage().nbytes() != storage.nbytes():
        _described_like(tensor, on_device(view, tensor.device).untyped_storage(), view)
    elif (view.shape, view.stride()) != (tensor.shape, tensor.stride()):
        _described_like(tensor, storage, view)


def _described_like(tensor, storage, model):
    layout = model.storage_offset(), model.shape, model.stride()
    _SET.redispatch(DESCRIPTION_ONLY, tensor, storage, *layout)
    return tensor
