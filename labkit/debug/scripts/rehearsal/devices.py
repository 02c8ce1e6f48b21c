"""Where each tensor of a rehearsal would be: on the CPU, on which GPU, or unknown.

Every tensor is really on the CPU. Its storage carries the device that it would have, so views share it.

    torch.ones(3), x.cpu()          on the CPU
    x.cuda(), device="cuda:1"       on that GPU; a move to or from a GPU copies, as it would there
    x + y                           where the inputs are; an error if they are known to be apart
    made by torch out of sight      unknown, such as a gradient in a hook or a shard of FSDP's

An unknown tensor goes with any other, so it may hide a mistake but never raises a false alarm.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from labkit.common.frames import LABKIT, TORCH
from labkit.common.tensors import tensors_in
from labkit.common.words import counted

CPU = torch.device("cpu")
UNKNOWN = torch.device("cpu", 0)  # a real device, so that torch can carry it for us as the default one

# `presumed` is the current GPU. It is also what an unknown tensor tells the script, so that very object means unknown.
gpus = SimpleNamespace(count=0, presumed=torch.device("cuda", 0))

# The functions that take no CPU tensor beside a GPU's, except a single number. Others, such as copy_, may.
_NEEDS_ONE_DEVICE = re.compile(
    r"_*([ir]?(add|sub|mul|div|truediv|floordiv|pow|matmul|and|or|xor)|lt|le|gt|ge|eq|ne|equal|(all|is)close"
    r"|(min|max)(imum)?|where|lerp|addc(mul|div)|(b|add|baddb)?mm|mv|dot|outer|einsum|(con)?cat|stack"
    r"|gather|scatter(_add)?|index_(select|add|copy|fill)|masked_(fill|select|scatter)"
    r"|(bi)?linear|conv(_transpose)?\dd|(batch|layer|group|instance|rms)_norm|embedding(_bag)?|lstm|gru"
    r"|scaled_dot_product_attention|multi_head_attention_forward|cosine_similarity"
    r"|(binary_)?cross_entropy(_with_logits)?|(nll|mse|l1|smooth_l1|huber)_loss|kl_div)_*"
)
# The parts of torch that look at a tensor's device in order to move it. Here they see no need to.
_MOVES_TENSORS = re.compile(r"/distributed/(fsdp|tensor|utils)")


def is_script(frame: FrameType) -> bool:
    """Whether this code is told that there are GPUs, as is all but torch's and labkit's."""
    return not frame.f_code.co_filename.startswith((TORCH, LABKIT))


def resolve(device: Any) -> torch.device:
    """The device that a name or a number stands for, with its index if it is a GPU."""
    if device is gpus.presumed:
        return UNKNOWN
    device = torch.device(_as_name(device))
    if device.type in ("cpu", "meta"):
        return device
    index = gpus.presumed.index if device.index is None else device.index
    if index >= gpus.count:
        raise RuntimeError(
            f"invalid device ordinal: {device}, with {counted(gpus.count, 'GPU')}. --gpus N rehearses more."
        )
    return torch.device("cuda", index)


def _as_name(device: Any) -> Any:
    """torch cannot read a bare number without an accelerator."""
    if type(device) is not int:
        return device
    return "cuda" if device < 0 else f"cuda:{device}"


def set_device(device: Any) -> None:
    if device is not None and resolve(device).type == "cuda":
        gpus.presumed = resolve(device)


@contextlib.contextmanager
def using_device(device: Any) -> Iterator[None]:
    before = gpus.presumed
    set_device(device)
    try:
        yield
    finally:
        gpus.presumed = before


def _storage(tensor: Any) -> Any:
    """None for whatever cannot carry a device, such as a sparse tensor or a DTensor."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor) and not tensor.is_meta:
        return tensor.untyped_storage()
    return None


def device_of(tensor: Any) -> torch.device:
    return getattr(_storage(tensor), "rehearsed_device", UNKNOWN)


def put(value: Any, device: torch.device) -> Any:
    """Note that the tensors in this value would be on the device."""
    for storage in map(_storage, tensors_in(value)):
        if storage is not None:
            storage.rehearsed_device = device
    return value


def forget(*values: Any) -> None:
    """On a GPU, torch would have moved these tensors to the current one for the script."""
    put([tensor for tensor in tensors_in(values) if device_of(tensor) != gpus.presumed], UNKNOWN)


class OnCpu(TorchFunctionMode):
    """Sees every call that makes, moves or uses a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = dict(kwargs or {})
        caller = sys._getframe(1)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")

        if func is torch.device or name == "_parse_to":  # these only name a device; Module.to calls the second
            if "device" in kwargs:
                kwargs["device"] = _as_name(kwargs["device"])
            return func(*map(_as_name, args[:1]), *args[1:], **kwargs)
        if name in ("device", "is_cuda", "is_cpu", "get_device", "numpy") and is_script(caller) and not args[0].is_meta:
            return _answer(name, *args, **kwargs)
        if name == "device" and _MOVES_TENSORS.search(caller.f_code.co_filename):
            forget(args)
        if name in ("pin_memory", "is_pinned"):
            return args[0] if name == "pin_memory" else True
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

        if name in ("cuda", "cpu"):
            named = args[1] if args[1:] else kwargs.get("device")
            func = torch.Tensor.to
            args = args[:1]
            kwargs = {"device": name if named is None else named, "memory_format": kwargs.get("memory_format")}
        # torch says "cpu" for a GPU too, since that is where it finds every tensor. Module.to speaks for the script.
        means_cpu = is_script(caller) or name == "cpu" or caller.f_code.co_name == "convert"
        if name in ("to", "type", "type_as") and args[1:] and not isinstance(args[1], torch.dtype | None):
            device, real = _destination(name, args[1], means_cpu)
            return _move(func, (args[0], real, *args[2:]), kwargs, device)
        if kwargs.get("device") is not None:
            device, kwargs["device"] = _destination(name, kwargs["device"], means_cpu)
            return _move(func, args, kwargs, device)

        # labkit's own checks are told, as torch is, that all is on the CPU, so they may compare any two tensors.
        is_labkit = caller.f_code.co_filename.startswith(LABKIT)
        device = UNKNOWN if is_labkit else _device_of_result(func, name, args, kwargs)
        with _cpu_kernels(name, args):
            result = func(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else [result]
        put([output for output in outputs if torch.is_tensor(output) and device_of(output) == UNKNOWN], device)
        return result


def _answer(question: str, tensor: torch.Tensor, force: bool = False) -> Any:
    """What the script learns of a tensor's device."""
    device = device_of(tensor)
    if question == "numpy":
        if device.type == "cuda" and not force:
            raise TypeError(f"can't convert a tensor on {device} to numpy. Call .cpu() first.")
        return tensor.numpy(force=force)
    if device == UNKNOWN:
        device = gpus.presumed
    is_cpu = device == CPU
    answers = {"device": device, "is_cpu": is_cpu, "is_cuda": not is_cpu, "get_device": -1 if is_cpu else device.index}
    return answers[question]


def _destination(name: str, named: Any, means_cpu: bool) -> tuple[torch.device, Any]:
    """Where a device, a tensor or a tensor type would take a tensor, and what to give torch in its place."""
    if torch.is_tensor(named):
        return device_of(named), named
    if name == "type":
        return UNKNOWN, named.replace("torch.cuda.", "torch.") if isinstance(named, str) else named
    device = resolve(named)
    if device == CPU and not means_cpu:
        return UNKNOWN, CPU
    return device, device if device.type == "meta" else CPU


def _move(func: Callable, args: tuple, kwargs: dict, device: torch.device) -> Any:
    """Make a call that names its device. Without a copy, ranks would train the very model that mp.spawn shared."""
    result = func(*args, **kwargs)
    if args and result is args[0] and _storage(result) is not None:
        source = device_of(result)
        if source == UNKNOWN and device == CPU:  # it may be in shared memory, which a copy would leave
            return result
        if device not in (source, UNKNOWN):
            result = result.clone()
    return put(result, device)


def _device_of_result(func: Callable, name: str, args: tuple, kwargs: dict) -> torch.device:
    """Of a call that names no device. Raises as torch would, if the inputs cannot meet."""
    if func in torch.utils._device._device_constructors():
        return UNKNOWN if any(map(torch.is_tensor, args)) else torch.get_default_device()
    inputs = list(tensors_in(args[:1] if name in ("__getitem__", "__deepcopy__") else (args, kwargs)))
    if name in ("lstm", "gru"):  # the lengths of a packed sequence belong on the CPU
        inputs = list(filter(torch.is_floating_point, inputs))
    devices = set(map(device_of, inputs))
    if devices - {CPU, UNKNOWN} and _NEEDS_ONE_DEVICE.fullmatch(name):
        by_device = {device_of(tensor): tensor for tensor in inputs if tensor.dim() or device_of(tensor) != CPU}
        devices = by_device.keys() - {UNKNOWN}
        if len(devices) > 1:
            apart = [f"{list(by_device[device].shape)} on {device}" for device in sorted(devices, key=str)]
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name.strip('_')} got one of shape "
                f"{' and one of shape '.join(apart)}. This fails on a GPU: move one with .to(device)."
            )
    return devices.pop() if len(devices) == 1 else UNKNOWN


@contextlib.contextmanager
def _cpu_kernels(name: str, args: tuple) -> Iterator[None]:
    """Choose a kernel that the CPU has, whichever the script asked for."""
    if name == "lstm":  # oneDNN has none in half precision on most CPUs
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            yield
    elif name != "scaled_dot_product_attention":
        yield
    elif args and hasattr(args[0], "device_mesh"):
        from torch.distributed.tensor.experimental import implicit_replication

        # DTensor cannot shard the CPU's flash attention, and the plain one makes its mask as an ordinary tensor.
        with sdpa_kernel(SDPBackend.MATH), implicit_replication():
            yield
    else:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            yield
