"""A GPU for torch that computes on the CPU, and is as strict as a real one about where tensors lie."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = ("__getitem__", "__setitem__", "copy_", "__set__", "_has_compatible_shallow_copy_type", "grad")


def _on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


class StandInTorchGpu(TorchFunctionMode):
    """It has no room for a tensor of more than `room` values. `ran` has the names of all that it computed."""

    def __init__(self, room):
        super().__init__()
        self.room, self.ran = room, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        there = any(map(_on_gpu, tensors))
        if there and function == torch.Tensor.device.__get__:
            return torch.device("cuda")
        if there and name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to":
            target = next((each for each in args[1:] if isinstance(each, str | torch.device)), target)
        if target is not None and str(target) != "meta":
            there, source = str(target) == "cuda", args[0] if name in ("to", "cpu") else None
            args = ["cpu" if each is target else each for each in args]
            result = function(*args, **kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)
            result = result.clone() if result is source and _on_gpu(source) != there else result
        else:
            if there and name not in _MAY_MIX and not all(_on_gpu(each) or not each.ndim for each in tensors):
                raise RuntimeError(f"{name} got tensors on two devices")
            result = function(*args, **kwargs)
        for tensor in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and there):
            if tensor.numel() > self.room:
                raise torch.OutOfMemoryError
            tensor.untyped_storage().on_gpu = True
        self.ran |= {name} if there else set()
        return result
