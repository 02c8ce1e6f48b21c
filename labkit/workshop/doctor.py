"""Check that this machine can run the lessons, and say how to mend it if not."""

import importlib.metadata
import platform
import shutil
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from labkit.world.api import run
from labkit.world.forkserver import start_method
from labkit.world.options import gpus_for_nccl, usable_cores, usable_gpus
from labkit.world.result import WorldError
from labkit.world.table import shared_table

TESTED_TORCH = (2, 11), (2, 16)
_NEEDED = "ipywidgets", "matplotlib", "pandas", "scikit-learn", "gymnasium", "tqdm"
_INSTALL_TORCH = "Install a tested, official build: python -m pip install --upgrade 'torch>=2.11,<2.17'"
_REINSTALL = "From labkit's folder, run: python -m pip install ."


class Outcome(NamedTuple):
    status: str  # ok, warn or FAIL
    found: str
    remedy: str = ""


def examine() -> Iterator[tuple[str, Outcome]]:
    """Each check's name and outcome, as soon as it is known."""
    checks = {
        "versions": _versions,
        "packages": _packages,
        "cores": _cores,
        "memory": _memory,
        "shared memory": _shared_memory,
        "GPUs": _gpus,
        "2 ranks": _two_ranks,
        "watching": _watching,
    }
    for name, check in checks.items():
        try:
            yield name, check()
        except Exception as error:
            remedy = (
                "If that names no fix, check that the loopback interface is up and TMPDIR is writable, and try "
                "LABKIT_START_METHOD=spawn."
            )
            yield name, Outcome("FAIL", f"{type(error).__name__}: {error}", remedy)


def _verdict(is_fine: bool, found: str, remedy: str) -> Outcome:
    return Outcome("ok", found) if is_fine else Outcome("warn", found, remedy)


def _versions() -> Outcome:
    found = f"Python {platform.python_version()}, torch {torch.__version__}, {platform.system()}"
    if not (dist.is_available() and dist.is_gloo_available()):
        return Outcome("FAIL", f"{found}, without gloo", _INSTALL_TORCH)
    is_tested = TESTED_TORCH[0] <= tuple(map(int, torch.__version__.split(".")[:2])) <= TESTED_TORCH[1]
    return _verdict(is_tested, found, "labkit is untested on this torch. " + _INSTALL_TORCH)


def _packages() -> Outcome:
    missing = [name for name in _NEEDED if not _is_installed(name)]
    if missing:
        return Outcome("FAIL", f"missing: {', '.join(missing)}", _REINSTALL)
    has_jupyter = _is_installed("jupyterlab") or _is_installed("google-colab")
    return _verdict(has_jupyter, "the lessons have what they need", f"`labkit lab` needs JupyterLab too. {_REINSTALL}")


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def _cores() -> Outcome:
    cores = usable_cores()
    return _verdict(cores >= 2, f"{cores} usable", "The lessons run, but show no speed-up. Give this machine 2 cores.")


def _memory() -> Outcome:
    free = psutil.virtual_memory().available / 1e9
    return _verdict(free >= 3, f"{free:.1f} GB free", "Some lessons need 3 GB. Close other programs and old kernels.")


def _shared_memory() -> Outcome:
    torch.zeros(1024).share_memory_()
    if platform.system() != "Linux":
        return Outcome("ok", "share_memory_() works")
    free = shutil.disk_usage("/dev/shm").free / 1e6
    remedy = "share_memory_() on a large model may fail. In Docker, pass --shm-size=2g."
    return _verdict(free >= 256, f"{free:,.0f} MB free in /dev/shm", remedy)


def _gpus() -> Outcome:
    remedy = "The lessons need none. To use one, install a CUDA build of torch that suits the GPU and its driver."
    found = torch.cuda.device_count()  # which counts those that this torch has no kernels or no driver for
    if found or shutil.which("nvidia-smi"):
        said = f"this torch sees {found} and can use {usable_gpus()}, of which {gpus_for_nccl()} with NCCL"
        return _verdict(0 < found == usable_gpus(), said, remedy)
    return Outcome("ok", "none; the lessons run on the CPU")


def _two_ranks() -> Outcome:
    table = shared_table(2, 1)
    run(_add_up, table, timeout=60)
    started = time.monotonic()
    sums = run(_add_up, table, timeout=60).values
    seconds = time.monotonic() - started
    if sums != [3.0, 3.0] or table.tolist() != [[3.0], [3.0]]:
        return Outcome("FAIL", f"all_reduce gave {sums}, and shared memory holds {table.tolist()}", _REINSTALL)
    return Outcome("ok", f"all_reduce and shared memory work; a launch by {start_method()} takes {seconds:.2f} s")


def _watching() -> Outcome:
    if not len(run(dist.barrier, timeout=60).calls):
        return Outcome("warn", "calls are not seen, so hangs get no diagnosis", _INSTALL_TORCH)
    try:
        run(_disagree, timeout=60)
    except WorldError as error:
        if error.finding.kind != "mismatch":
            raise
        return Outcome("ok", "a planted mismatch was caught")
    return Outcome("FAIL", "a planted mismatch was missed", _INSTALL_TORCH)


def _add_up(table: torch.Tensor) -> float:
    value = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(value)
    table[dist.get_rank()] = value
    return value.item()


def _disagree() -> None:
    dist.all_reduce(torch.zeros(1 + dist.get_rank()))
