"""A fake accelerator. It computes on the CPU, but its tensors report `is_cuda` and raise when mixed with the CPU's.

Importing this registers the device permanently, so import it only in a process of its own.
"""

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class FakeBackend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("fake", FakeBackend())
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)
FAKE_DEVICE = torch.device("fake", 0)


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, cpu_tensor):
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=FAKE_DEVICE)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return FakeDeviceMode().__torch_dispatch__(op, types, args, kwargs)

    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, *_):
        return FakeDeviceTensor(inner_tensors["cpu_tensor"])

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()


class FakeDeviceMode(TorchDispatchMode):
    """In this mode, tensors can be created on the fake device and moved to it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target_device = kwargs.get("device")
        if (
            not any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
            and getattr(target_device, "type", None) != "fake"
        ):
            return op(*args, **kwargs)
        key = (
            DispatchKey.CompositeExplicitAutograd if op.namespace == "ftorch" else DispatchKey.CompositeImplicitAutograd
        )
        if op.has_kernel_for_dispatch_key(key):  # a composite operator: check its components
            with self:
                return op._op_dk(key, *args, **kwargs)
        _check_devices(op, args, kwargs, tensors)
        if target_device is not None:
            kwargs["device"] = torch.device("cpu")
        cpu_args, cpu_kwargs = tree_map_only(FakeDeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
        result = op(*cpu_args, **cpu_kwargs)
        if op is torch.ops.aten.copy_.default:
            return args[0]
        if target_device is not None and target_device.type != "fake":
            return result
        mutated = {id(t.cpu_tensor): t for t in tensors if isinstance(t, FakeDeviceTensor) and op._schema.is_mutable}
        with torch.inference_mode(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            return tree_map_only(
                torch.Tensor, lambda cpu_tensor: _wrap_output(cpu_tensor, mutated.get(id(cpu_tensor))), result
            )


def _check_devices(op, args, kwargs, tensors):
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_") and isinstance(
        args[0], FakeDeviceTensor
    ):  # indices may be on the CPU
        tensors = [args[0], *(arg for arg in args[2:] if isinstance(arg, torch.Tensor))]
    cpu_tensors = [
        t for t in tensors if not isinstance(t, FakeDeviceTensor) and (t.ndim or (name[-1] == "_" and t is args[0]))
    ]
    if name not in ("copy_", "_to_copy") and (cpu_tensors or kwargs.get("generator") is not None):
        raise RuntimeError(f"{op} was given arguments on two devices")


def _wrap_output(cpu_tensor, wrapper):
    if wrapper is None:
        return FakeDeviceTensor(cpu_tensor)
    if (wrapper.shape, wrapper.stride()) != (cpu_tensor.shape, cpu_tensor.stride()):
        with (
            torch._C._DisableTorchDispatch(),
            torch._C._SetExcludeDispatchKeyGuard(DispatchKey.PrivateUse1, True),
            torch._C._IncludeDispatchKeyGuard(DispatchKey.Meta),
        ):
            torch.ops.aten.as_strided_(wrapper, cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset())
    return wrapper
