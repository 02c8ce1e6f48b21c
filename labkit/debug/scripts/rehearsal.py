"""`labkit run --cpu`: run a script that was written for GPUs on the CPU, with gloo.

The script is told that there are GPUs, so that it takes the branches that it would take there. torch is told that
there are none, and each GPU that the script names becomes the CPU on its way in.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from labkit.common.frames import LABKIT, TORCH, is_users
from labkit.common.words import counted
from labkit.watch.findings import Finding

_CPU = torch.device("cpu")
_MEMORY = 80 << 30
_gpus = _current = 0

_TORCH_LACKS_A_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA_HOME|CUDA (functions )?not (available|installed)"
    r"|have NCCL built in|only supported with GPUs|'_(cuda|nccl)_|dummy base class|from the 'CUDA' backend"
    r"|Cannot access accelerator|non-CPU accelerator|'None:\d+'|0 active drivers|libcuda|ATen_cuda|driver version is"
    r"|No module named '(triton|flash_attn|apex|cupy|pynvml|transformer_engine)"
)
_NO_CPU_KERNEL = re.compile(
    r"from the 'CPU' backend|ProcessGroupNCCL|capturable=True|is_cuda\(\)"
    r"|(must be|to be|require[sd]) (a |on )?(CUDA|cuda|GPU)"
)
_ASKS_FOR_A_GPU = re.compile(r"(cuda|accelerator)\.(is_available|device_count|current_accelerator)\(")
_NAMES_A_GPU = re.compile(r"(Assertion|Runtime|Value)Error.*\b(CUDA|GPU)|(Exception|SystemExit).*\b(CUDA|GPU)", re.I)


def notice(gpus: int) -> str:
    return f"this is a rehearsal: the script sees {counted(gpus, 'GPU')}, but its times and numerics are the CPU's."


def advise(finding: Finding, rehearsed: bool) -> Finding:
    """The finding, with a hint that says so if its cause is the want of a real GPU."""
    if finding.kind != "error":
        return finding
    lacks_a_gpu = _TORCH_LACKS_A_GPU.search(finding.summary)
    if rehearsed and (lacks_a_gpu or _NO_CPU_KERNEL.search(finding.summary)):
        where = f"{finding.sites[0].location} needs" if finding.sites else "it needs"
        hint = f"This cannot be rehearsed: {where} a real GPU. Give it a path in plain torch, or skip it, for --cpu."
        return dataclasses.replace(finding, hint=hint)
    asks = _NAMES_A_GPU.search(finding.summary) or any(_ASKS_FOR_A_GPU.search(site.source) for site in finding.sites)
    too_few = "invalid device ordinal" in finding.summary
    if not rehearsed and (lacks_a_gpu or too_few or (asks and not torch.cuda.is_available())):
        hint = "This script wants a GPU that is not here. To rehearse it on the CPU, unchanged, use labkit run --cpu."
        return dataclasses.replace(finding, hint=hint)
    return finding


def rehearse(gpus: int) -> None:
    """From now on, in this process and those that it forks, there seem to be this many GPUs."""
    global _gpus
    already, _gpus = _gpus, gpus
    if already:
        return
    torch.compiler.set_stance("force_eager")  # kernels compiled for the CPU would take minutes and prove nothing
    _hide_real_gpus()
    _show_gpus()
    _redirect_arguments()
    _replace_gpu_only_parts()
    # A mode holds for one thread, and is off inside the calls that it handles, of which backward is one.
    _OnCpu().__enter__()
    _in_mode(threading.Thread, "_bootstrap_inner")
    _in_mode(torch.autograd, "_engine_run_backward")


class _OnCpu(TorchFunctionMode):
    """Sees every call that makes or moves a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.device or name == "_parse_to":  # these only name a device; Module.to calls the second
            named = {key: _named(value) if key == "device" else value for key, value in kwargs.items()}
            return func(*map(_named, args[:1]), *args[1:], **named)
        if func in (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu):
            return _move(name, *args, **kwargs)
        if name in ("pin_memory", "is_pinned"):
            return args[0] if name == "pin_memory" else True
        if name == "__get__" and func.__self__ is torch.Tensor.is_cuda:
            return is_users(sys._getframe(1).f_code.co_filename) and not args[0].is_meta
        if name == "scaled_dot_product_attention":
            return _attention(func, args, kwargs)
        if name == "lstm":  # oneDNN has none in half precision on most CPUs
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return func(*args, **kwargs)
        if name == "type" and args[1:] and isinstance(args[1], str):
            args = args[0], args[1].replace("torch.cuda.", "torch."), *args[2:]
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if _is_gpu(kwargs.get("device")):
            return _placed(func(*args, **kwargs | {"device": _CPU}))
        result = func(*args, **kwargs)
        return _placed(result) if isinstance(result, torch.Tensor) and args and _is_placed(args[0]) else result


def _named(device: Any) -> Any:
    return f"cuda:{max(device, 0)}" if type(device) is int else device


def _is_gpu(device: Any) -> bool:
    if type(device) is not int and not isinstance(device, str | torch.device):
        return False
    device = torch.device(_named(device))
    if device.type == "cuda" and (device.index or 0) >= _gpus:
        raise RuntimeError(f"invalid device ordinal: {device}, with {counted(_gpus, 'GPU')}. --gpus N rehearses more.")
    return device.type not in ("cpu", "meta")


def _storage(tensor: Any) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return tensor.untyped_storage() if is_plain else None


def _is_placed(tensor: Any) -> bool:
    return hasattr(_storage(tensor), "on_gpu")


def _placed(tensor: Any) -> Any:
    """Mark the tensor's memory as a GPU's, which tells a move that copies from one that does nothing."""
    if (storage := _storage(tensor)) is not None:
        storage.on_gpu = True
    return tensor


def _move(method: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A move to or from a GPU is a copy. Without one, ranks would train the very model that mp.spawn shared."""
    if method != "to":
        target = args[0] if args else kwargs.get("device")
        args, kwargs = (method if target is None else target,), {"memory_format": kwargs.get("memory_format")}
    target = args[0] if args else kwargs.get("device")
    if to_gpu := _is_gpu(target):
        args, kwargs = ((_CPU, *args[1:]), kwargs) if args else (args, kwargs | {"device": _CPU})
    moved = tensor.to(*args, **kwargs)
    # A torch.device may be another tensor's, which says cpu and means a GPU; so only the word itself leaves one.
    on_gpu = to_gpu or (_is_placed(tensor) and not (isinstance(target, str) and target == "cpu"))
    if moved is tensor and _storage(tensor) is not None and on_gpu != _is_placed(tensor):
        moved = tensor.clone()
    return _placed(moved) if on_gpu else moved


def _replace_gpu_only_parts() -> None:
    from torch.distributed import fsdp

    _redirect(fsdp.FullyShardedDataParallel, "__init__", device_id=_returns(_CPU))
    fsdp._flat_param.FlatParamHandle.to_cpu = _no_context  # type: ignore[method-assign]  # it would free the only copy
    vars(fsdp._init_utils).update(_check_module_states_for_sync_module_states=_nothing)
    DistributedDataParallel._check_comm_hook = _nothing  # type: ignore[method-assign]  # it asks NCCL about bfloat16
    torch.nn.SyncBatchNorm.forward = _sync_batch_norm  # type: ignore[method-assign, assignment]
    DistributedDataParallel._passing_sync_batchnorm_handle = _nothing  # type: ignore[method-assign]
    torch.Tensor.record_stream = _nothing  # type: ignore[method-assign]
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing, mark=_nothing)


def _attention(attention: Callable, args: tuple, kwargs: dict) -> torch.Tensor:
    """Whichever kernel the script asked for, the plain one may stand in."""
    if not any(hasattr(tensor, "device_mesh") for tensor in (*args, *kwargs.values())):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return attention(*args, **kwargs)
    from torch.distributed.tensor.experimental import implicit_replication

    # DTensor cannot shard the CPU's flash attention, and the plain one makes its mask as an ordinary tensor.
    with sdpa_kernel(SDPBackend.MATH), implicit_replication():
        return attention(*args, **kwargs)


def _sync_batch_norm(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """torch's has only GPU kernels. Like it, this makes one call in the forward pass and one in the backward."""
    if not (layer.training and dist.is_initialized()):
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, input)

    def summed(tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := tensor.detach().contiguous().clone(), group=layer.process_group)
        return total

    rows = input.movedim(1, -1).double()
    own = torch.stack([rows.pow(power).flatten(0, -2).sum(0) for power in range(3)])
    sums = own - own.detach() + summed(own)
    if sums.requires_grad:
        sums.register_hook(summed)
    count, mean = sums[0].detach(), sums[1] / sums[0].detach()
    variance = sums[2] / count - mean**2
    if layer.track_running_stats:
        layer.num_batches_tracked += 1
        momentum = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
        layer.running_mean += momentum * (mean.detach() - layer.running_mean)
        layer.running_var += momentum * (variance.detach() * count / (count - 1) - layer.running_var)
    rows = (rows - mean) * (variance + layer.eps).rsqrt()
    rows = rows if layer.weight is None else rows * layer.weight
    return (rows if layer.bias is None else rows + layer.bias).movedim(-1, 1).to(input.dtype).contiguous()


def _in_mode(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def in_mode(*args: Any, **kwargs: Any) -> Any:
        with _OnCpu():
            return original(*args, **kwargs)

    setattr(owner, name, in_mode)


def _redirect_arguments() -> None:
    """For the parts of torch that are given a GPU, and make no tensor on it."""

    def cpu(device: Any) -> Any:
        return "cpu" if _is_gpu(device) else device

    def gloo(backend: str | None) -> str | None:
        return "gloo" if backend and "nccl" in backend.lower() else backend

    # NCCL counts elements where gloo compares shapes.
    def flat(output: torch.Tensor) -> torch.Tensor:
        return output.view(-1)

    @functools.wraps(gather := dist.all_gather)
    def all_gather(tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        fits = tensor_list and tensor.shape != tensor_list[0].shape and tensor.numel() == tensor_list[0].numel()
        return gather(tensor_list, tensor.reshape_as(tensor_list[0]) if fits else tensor, *args, **kwargs)

    dist.all_gather = all_gather
    for module in (dist, dist.distributed_c10d):
        for name in {"all_gather_into_tensor", "all_gather_single"} & vars(module).keys():
            _redirect(module, name, output_tensor=flat, input_tensor=torch.flatten)
        for name in {"reduce_scatter_tensor", "reduce_scatter_single"} & vars(module).keys():
            _redirect(module, name, output=flat, input=torch.flatten)
        _redirect(module, "init_process_group", backend=gloo, device_id=_nothing, pg_options=_nothing)
        _redirect(module, "new_group", backend=gloo, device_id=_nothing, pg_options=_nothing)
        _redirect(module, "barrier", device_ids=_nothing)
    _redirect(dist.DeviceMesh, "__init__", device_type=cpu)
    _redirect(DistributedDataParallel, "__init__", device_ids=_nothing, output_device=_nothing)
    _redirect(torch.utils.data.DataLoader, "__init__", pin_memory=_returns(False))
    _redirect(torch, "load", map_location=lambda to: to if to in ("meta", torch.device("meta")) else "cpu")
    _redirect(torch.random, "fork_rng", devices=_returns([]))
    _redirect(DeviceContext, "__init__", device=cpu)
    _redirect(torch.amp.GradScaler, "__init__", device=cpu)
    _redirect(torch.autocast, "__init__", device_type=cpu)
    _redirect(torch.amp, "custom_fwd", device_type=cpu)
    _redirect(torch.amp, "custom_bwd", device_type=cpu)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))


def _redirect(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        for key, change in changes.items():
            given.arguments[key] = change(given.arguments.get(key, signature.parameters[key].default))
        return original(*given.args, **given.kwargs)

    setattr(owner, name, redirected)


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


_nothing = _returns(None)
_no_context = _returns(contextlib.nullcontext())


class _Stream(contextlib.AbstractContextManager):
    """Work on the CPU is done by the time that it returns, so a stream or an event has nothing to wait for."""

    synchronize = wait = wait_event = wait_stream = __init__ = __exit__ = _nothing
    query = _returns(True)

    def record_event(self, event: Any = None) -> "_Event":
        (event := event or _Event()).record()
        return event


class _Event(_Stream):
    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event._time - self._time) * 1000


class _GeneratorType(type):
    def __call__(cls, device: Any = None) -> Any:
        return torch._C.Generator()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


def _set_device(device: Any) -> None:
    global _current
    if device != -1 and _is_gpu(device):
        _current = torch.device(_named(device)).index or 0


def _hide_real_gpus() -> None:
    for module in (torch.cuda, torch.accelerator):
        vars(module).update(is_available=_returns(False), device_count=_returns(0))
    torch.accelerator.current_accelerator = _nothing
    torch._C._get_accelerator = _returns(_CPU)


def _show_gpus() -> None:
    properties = SimpleNamespace(name="rehearsal", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    answers: dict[str, Any] = {
        "is_available is_bf16_supported": _returns(True),
        "is_current_stream_capturing": _returns(False),
        "device_count": lambda: _gpus,
        "current_accelerator": _returns(torch.device("cuda")),
        "current_device current_device_index current_device_idx": lambda: _current,
        "set_device set_device_index set_device_idx": _set_device,
        "get_device_properties": _returns(properties),
        "get_device_name": _returns(properties.name),
        "get_device_capability": _returns((properties.major, properties.minor)),
        "init synchronize set_stream empty_cache ipc_collect set_per_process_memory_fraction": _nothing,
        "reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated": _nothing,
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved utilization": _returns(0),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": _returns(""),
        "mem_get_info get_memory_info": _returns((_MEMORY, _MEMORY)),
        "device device_of device_index stream": _no_context,
        "current_stream default_stream": _returns(_Stream()),
        "Stream": _Stream,
        "Event": _Event,
        "default_generators": (torch.default_generator,) * _gpus,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * _gpus,
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
    }
    by_name = {name: answer for names, answer in answers.items() for name in names.split()}
    types = {name: getattr(torch, name) for name in vars(torch.cuda) if re.fullmatch(r"[A-Z]\w+Tensor", name)}
    _pretend(torch.cuda, **by_name, **types)
    _pretend(torch.accelerator, **by_name)
    _pretend(torch, Stream=_Stream, Event=_Event, get_device_module=_returns(torch.cuda))
    _pretend(torch, Generator=_GeneratorType("Generator", (), {}))
    _pretend(torch, is_autocast_enabled=lambda device_type=None: torch.is_autocast_enabled("cpu"))
    _pretend(torch, get_autocast_dtype=lambda device_type: torch.get_autocast_dtype("cpu"))
    _pretend(torch, get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"))
    _pretend(torch.version, cuda=torch.version.cuda or "12.8")
    _pretend(dist, is_nccl_available=_returns(True))


def _pretend(module: ModuleType, **answers: Any) -> None:
    """Give these in place of the module's own attributes, to all but torch and labkit."""

    def attribute(name: str) -> property:
        def get(_: ModuleType) -> Any:
            is_inside = sys._getframe(1).f_code.co_filename.startswith((TORCH, LABKIT))
            return vars(module)[name] if is_inside else answers[name]

        return property(get, lambda _, value: answers.update({name: value}))

    attributes = {name: attribute(name) for name in answers if name in vars(module)}
    module.__class__ = type("module", (type(module),), attributes)
