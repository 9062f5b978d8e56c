"""A device that is no CPU to torch or to p2pavg, as MPS is, and that fails p2pavg's own threads, as MPS may.

Its memory is the host's and its kernels are the CPU's. Its tensors can't be resized, or unpickled onto it, and it
can't be taken out of a process again.
"""

import ctypes
import functools
import threading
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
_EXTENSION_DEVICE, _DEVICE_TYPE_OFFSET = 12, 8  # in DLPack
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Meter:
    """What torch.cuda tells of a GPU."""

    allocated = peak = 0  # bytes
    waits = 0  # for a result on the host
    strays = 0  # operations on p2pavg's own threads
    admits_workers = False


def _count(size):
    Meter.allocated += size
    Meter.peak = max(Meter.peak, Meter.allocated)


def _is_worker():
    """trio names its workers "<function> from <task>"."""
    return (name := threading.current_thread().name).startswith("p2pavg") or " from " in name


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), torch.device("cpu"), own.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(tensor):
    _count(size := tensor.untyped_storage().nbytes())
    weakref.finalize(tensor.untyped_storage(), _count, -size)
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int.from_address(_pointer_in(capsule, b"dltensor") + _DEVICE_TYPE_OFFSET).value = _EXTENSION_DEVICE
    return torch._C._from_dlpack(capsule)


def _run(operation, *args, **kwargs):
    if _is_worker() and not Meter.admits_workers:
        Meter.strays += 1
        raise RuntimeError(f"{operation} ran on {NAME} in the thread {threading.current_thread().name!r}")
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if operation is torch.ops.aten.copy_.default:
        Meter.waits += args[0].is_cpu
    elif operation is torch.ops.aten._local_scalar_dense.default:
        Meter.waits += 1
    elif any(each.is_cpu and each.dim() and each.is_floating_point() for each in given):
        raise RuntimeError(f"{operation} was given tensors on {NAME} and on the CPU")
    aliases = {id(each): _on_host(each) for each in given}
    originals = {id(aliases[id(each)]): each for each in given}
    args, kwargs = tree_map_only(torch.Tensor, lambda each: aliases[id(each)], (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    result = operation(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda it: originals[id(it)] if id(it) in originals else _on_device(it), result)


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name.startswith("aten::") and (has("CPU") or name == "aten::copy_"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if operation.is_view:  # which only describes a tensor anew, whatever its device
                library.impl(operation, functools.partial(operation._op_dk, torch._C.DispatchKey.CPU), "PrivateUse1")
            else:
                library.impl(operation, functools.partial(_run, operation), "PrivateUse1")
    return library
