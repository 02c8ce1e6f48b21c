"""`labkit run --cpu`: run a script that was written for GPUs on the CPU, with gloo.

The script and its libraries are told that there are GPUs, so that they take the branches that they would take there.
torch is told that there are none.

    the script                                                            torch
    x.cuda(), device="cuda", x + y   --> devices    notes where each  --> the CPU
                                                    tensor would be
    dist.all_reduce(x), dist.isend   --> nccl       refuses what      --> gloo
                                                    NCCL refuses
    torch.cuda.*, autocast, DDP      --> stand_ins  answers, or changes the arguments

This folder uses many of torch's private names, but only once `rehearse` has been called.
"""

import dataclasses
import re

import torch

from labkit.common.words import counted
from labkit.debug.scripts.rehearsal import devices, stand_ins
from labkit.watch.findings import Finding

LIMITS = (
    "a rehearsal cannot show a lack of GPU memory, a GPU's speed or rounding, a race between streams, or a fault of "
    "the network."
)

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
_ASKS_FOR_A_GPU = re.compile(
    r"(cuda|accelerator)\.(is_available|device_count|current_accelerator)\("
    r"|((Assertion|Runtime|Value)Error|Exception|SystemExit).*\b(CUDA|GPU)",
    re.IGNORECASE,
)


def rehearse(gpus: int) -> None:
    """From now on, in this process and those that it forks, there seem to be this many GPUs."""
    is_first = not devices.gpus.count
    devices.gpus.count = gpus
    if is_first:
        stand_ins.install()


def notice(gpus: int) -> str:
    return f"this is a rehearsal: the script sees {counted(gpus, 'GPU')}, and runs on the CPU."


def advise(finding: Finding, rehearsed: bool) -> Finding:
    """The finding, with another hint if it comes of wanting a real GPU, or of NCCL's order of messages."""
    hint = _hint_in_a_rehearsal(finding) if rehearsed else _hint_without_one(finding)
    return dataclasses.replace(finding, hint=hint or finding.hint)


def _hint_in_a_rehearsal(finding: Finding) -> str:
    summary = finding.summary
    if finding.kind == "error" and (_TORCH_LACKS_A_GPU.search(summary) or _NO_CPU_KERNEL.search(summary)):
        where = finding.sites[0].location if finding.sites else "it"
        return f"This cannot be rehearsed: {where} needs a real GPU. Give it a path in plain torch, or skip it."
    if "wait for each other" in summary and any(site.doing.startswith(("send", "recv")) for site in finding.sites):
        return (
            "NCCL runs a group's calls one after another, isend and irecv too, and pairs messages by their order and "
            "not by their tags. Where a rank both sends and receives, put both in one dist.batch_isend_irecv."
        )
    return ""


def _hint_without_one(finding: Finding) -> str:
    evidence = "\n".join([finding.summary, *(site.source for site in finding.sites)])
    asks_in_vain = _ASKS_FOR_A_GPU.search(evidence) and not torch.cuda.is_available()
    lacks_a_gpu = _TORCH_LACKS_A_GPU.search(evidence) or "invalid device ordinal" in evidence
    if finding.kind == "error" and (lacks_a_gpu or asks_in_vain):
        return "This script wants a GPU that is not here. To rehearse it on the CPU, unchanged, use labkit run --cpu."
    return ""
