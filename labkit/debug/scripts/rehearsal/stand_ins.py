"""The table of what stands in for each part of torch that needs a GPU.

There are three kinds of entry. `_pretend` gives the script another answer than torch gets, `_redirect` changes the
arguments of a function, and `_stand_in` replaces something for everyone.
"""

import contextlib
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
from torch.nn.parallel import DistributedDataParallel

from labkit.common import patches
from labkit.debug.scripts.rehearsal import devices, nccl
from labkit.debug.scripts.rehearsal.devices import CPU, UNKNOWN, gpus

_MEMORY = 80 << 30


def install() -> None:
    torch.compiler.set_stance("force_eager")  # kernels compiled for the CPU would take minutes and prove nothing
    _hide_real_gpus()
    _show_gpus()
    _put_gloo_for_nccl()
    _redirect_devices()
    _replace_gpu_only_parts()
    # A mode holds for one thread, and is off inside the calls that it handles, of which backward is one.
    devices.OnCpu().__enter__()
    patches.wrap(threading.Thread, "_bootstrap_inner", _in_mode)
    patches.wrap(torch.autograd, "_engine_run_backward", _in_mode)


def _in_mode(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with devices.OnCpu():
        return function(*args, **kwargs)


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


_nothing = _returns(None)
_no_context = _returns(contextlib.nullcontext())


def _pretend(module: ModuleType, **answers: Any) -> None:
    """Give these to the script in place of the module's own attributes, where this torch has such attributes."""

    def attribute(name: str) -> property:
        def get(_: ModuleType) -> Any:
            return answers[name] if devices.is_script(sys._getframe(1)) else vars(module)[name]

        return property(get, lambda _, value: answers.update({name: value}))

    attributes = {name: attribute(name) for name in answers if name in vars(module)}
    module.__class__ = type("module", (type(module),), attributes)


def _redirect(owner: Any, name: str, then: Callable = _nothing, **changes: Callable[[Any], Any]) -> None:
    """Change the named arguments of each call. `then` gets the result, and the arguments as they were given."""
    signature = inspect.signature(getattr(owner, name))

    def redirected(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = dict(call.arguments)
        for key, change in changes.items():
            call.arguments[key] = change(given.get(key, signature.parameters[key].default))
        result = original(*call.args, **call.kwargs)
        then(result, **given)
        return result

    patches.wrap(owner, name, redirected)


def _stand_in(owner: Any, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        patches.replace(owner, name, _returns(replacement))


def _hide_real_gpus() -> None:
    for module in (torch.cuda, torch.accelerator):
        _stand_in(module, is_available=_returns(False), device_count=_returns(0))
    _stand_in(torch.accelerator, current_accelerator=_nothing)
    _stand_in(torch._C, _get_accelerator=_returns(CPU))


def _show_gpus() -> None:
    properties = SimpleNamespace(name="rehearsal", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    answers: dict[str, Any] = {
        "is_available is_bf16_supported": _returns(True),
        "is_current_stream_capturing": _returns(False),
        "device_count": lambda: gpus.count,
        "current_accelerator": _returns(torch.device("cuda")),
        "current_device current_device_index current_device_idx": lambda: gpus.presumed.index,
        "set_device set_device_index set_device_idx": devices.set_device,
        "get_device_properties": _returns(properties),
        "get_device_name": _returns(properties.name),
        "get_device_capability": _returns((properties.major, properties.minor)),
        "init synchronize set_stream empty_cache ipc_collect set_per_process_memory_fraction": _nothing,
        "reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated": _nothing,
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved utilization": _returns(0),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": _returns(""),
        "mem_get_info get_memory_info": _returns((_MEMORY, _MEMORY)),
        "device device_index": devices.using_device,
        "device_of stream": _no_context,
        "current_stream default_stream": _returns(_Stream()),
        "Stream": _Stream,
        "Event": _Event,
        "default_generators": (torch.default_generator,) * gpus.count,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * gpus.count,
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
    }
    by_name = {name: answer for names, answer in answers.items() for name in names.split()}
    types = {name: getattr(torch, name) for name in vars(torch.cuda) if re.fullmatch(r"[A-Z]\w+Tensor", name)}
    _pretend(torch.cuda, **by_name, **types)
    _pretend(torch.accelerator, **by_name)
    _pretend(
        torch,
        Stream=_Stream,
        Event=_Event,
        Generator=_GeneratorType("Generator", (), {}),
        get_device_module=_returns(torch.cuda),
        from_numpy=lambda array: devices.put(torch.from_numpy(array), CPU),
        is_autocast_enabled=lambda device_type=None: torch.is_autocast_enabled("cpu"),
        get_autocast_dtype=lambda device_type: torch.get_autocast_dtype("cpu"),
        get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"),
    )
    _pretend(torch.version, cuda=torch.version.cuda or "12.8")


def _put_gloo_for_nccl() -> None:
    def gloo(backend: str | None) -> str | None:
        return "gloo" if backend and "nccl" in backend.lower() else backend

    # NCCL counts elements where gloo compares shapes.
    def flat(output: torch.Tensor) -> torch.Tensor:
        return output.view(-1)

    def all_gather(gather: Callable, tensor_list: list, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor_list and tensor.numel() == tensor_list[0].numel():
            tensor = tensor.reshape_as(tensor_list[0])
        return gather(tensor_list, tensor, *args, **kwargs)

    patches.wrap(dist, "all_gather", all_gather)
    for module in (dist, dist.distributed_c10d):
        for name in {"all_gather_into_tensor", "all_gather_single"} & vars(module).keys():
            _redirect(module, name, output_tensor=flat, input_tensor=torch.flatten)
        for name in {"reduce_scatter_tensor", "reduce_scatter_single"} & vars(module).keys():
            _redirect(module, name, output=flat, input=torch.flatten)
        for name in ("init_process_group", "new_group"):
            _redirect(module, name, nccl.note_backend, backend=gloo, device_id=_nothing, pg_options=_nothing)
        _redirect(module, "barrier", device_ids=_nothing)

    calls = {name: nccl.following_the_rules(vars(dist)[name]) for name in nccl.CALLS.split() if name in vars(dist)}
    _pretend(dist, is_nccl_available=_returns(True), get_backend=nccl.backend_of, **calls)
    patches.wrap(dist.Work, "wait", nccl.wait_once)
    # The messages of a batch go together, so they get torch's own isend and irecv.
    _stand_in(dist.distributed_c10d, _check_op=_nothing)
    _redirect(dist.P2POp, "__init__", op=lambda op: vars(dist)[op.__name__])


def _redirect_devices() -> None:
    """For the parts of torch that are given a GPU, and make no tensor on it."""

    def cpu(device: Any) -> Any:
        return "meta" if str(device) == "meta" else "cpu"

    def choose_gpu(*_: Any, **__: Any) -> None:
        devices.set_device(gpus.presumed.index or dist.get_node_local_rank(0))  # as a mesh does, unless the script has

    def wrapped(_: None, self: Any, device_ids: Any = None, **__: Any) -> None:
        nccl.check_wrapped(self)
        if device_ids:  # then DDP moves its inputs
            self.register_forward_pre_hook(devices.forget, with_kwargs=True)

    _redirect(dist.DeviceMesh, "__init__", choose_gpu, device_type=cpu)
    _redirect(DistributedDataParallel, "__init__", wrapped, device_ids=_nothing, output_device=_nothing)
    _redirect(torch.utils.data.DataLoader, "__init__", pin_memory=_returns(False))
    _redirect(torch, "load", map_location=cpu)
    _redirect(torch.random, "fork_rng", devices=_returns([]))
    _redirect(torch.utils._device.DeviceContext, "__init__", device=lambda to: UNKNOWN if cpu(to) == "cpu" else to)
    _redirect(torch, "set_default_tensor_type", lambda *_, **__: torch.set_default_device(UNKNOWN))
    _redirect(torch.amp.GradScaler, "__init__", device=cpu)
    _redirect(torch.autocast, "__init__", device_type=cpu)
    _redirect(torch.amp, "custom_fwd", device_type=cpu)
    _redirect(torch.amp, "custom_bwd", device_type=cpu)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))


def _replace_gpu_only_parts() -> None:
    from torch.distributed import fsdp

    def moving_inputs(forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        devices.forget(args, kwargs)
        return forward(*args, **kwargs)

    patches.wrap(torch.nn.DataParallel, "forward", moving_inputs)
    patches.wrap(fsdp._fully_shard._fsdp_state.FSDPState, "_pre_forward", moving_inputs)
    loader = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    _redirect(loader, "_next_data", lambda batch, self: devices.put(batch, CPU))  # a worker's notes stay behind

    _redirect(fsdp.FullyShardedDataParallel, "__init__", device_id=_returns(CPU))
    _stand_in(fsdp._flat_param.FlatParamHandle, to_cpu=_no_context)  # it would free the only copy
    torch.cpu.Stream.synchronize = _nothing  # type: ignore[attr-defined]  # FSDP calls it when it offloads
    _stand_in(fsdp._init_utils, _check_module_states_for_sync_module_states=_nothing)
    # The first of these asks NCCL about bfloat16.
    _stand_in(DistributedDataParallel, _check_comm_hook=_nothing, _passing_sync_batchnorm_handle=_nothing)
    _stand_in(torch.nn.SyncBatchNorm, forward=_sync_batch_norm)
    _stand_in(torch.Tensor, record_stream=_nothing)
    _stand_in(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, mark=_nothing)


def _sync_batch_norm(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """torch's has only GPU kernels. Like it, this makes one call in the forward pass and one in the backward."""
    if not (layer.training and dist.is_initialized()):
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, input)

    def summed(tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.detach().contiguous().clone()
        dist.all_reduce(total, group=layer.process_group)
        return total

    rows = input.movedim(1, -1).double()
    own = torch.stack([rows.pow(power).flatten(0, -2).sum(0) for power in range(3)])
    sums = own - own.detach() + summed(own)
    if sums.requires_grad:
        sums.register_hook(summed)
    count = sums[0].detach()
    mean = sums[1] / count
    variance = sums[2] / count - mean**2
    if layer.track_running_stats:
        layer.num_batches_tracked += 1
        momentum = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
        layer.running_mean += momentum * (mean.detach() - layer.running_mean)
        layer.running_var += momentum * (variance.detach() * count / (count - 1) - layer.running_var)
    rows = (rows - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        rows = rows * layer.weight
    if layer.bias is not None:
        rows = rows + layer.bias
    return rows.movedim(-1, 1).to(input.dtype).contiguous()


class _Stream(contextlib.AbstractContextManager):
    """Work on the CPU is done by the time that it returns, so a stream or an event has nothing to wait for."""

    synchronize = wait = wait_event = wait_stream = __init__ = __exit__ = _nothing
    query = _returns(True)

    def record_event(self, event: Any = None) -> "_Event":
        event = event or _Event()
        event.record()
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
