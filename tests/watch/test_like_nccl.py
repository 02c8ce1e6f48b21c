"""What NCCL and CUDA do differently, as far as a CPU can show it."""

import _thread
import operator
import threading

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, outcome, ship_by_value

from labkit.watch import handles, recorder

ship_by_value(__name__)


def test_a_barrier_that_spins_inside_its_operator():
    def spin(*args, **kwargs):
        while True:
            torch.ones(200, 200).exp()

    def main():
        library = torch.library.Library("c10d", "IMPL")
        library.impl("barrier", spin, "CPU")
        if dist.get_rank() == 0:
            dist.barrier()

    finding = diagnose("deadlock", main)
    assert "rank 0 waits for rank 1" in finding.summary and finding.sites[0].source == "dist.barrier()"


def test_on_nccl_no_future_is_taken_and_tags_do_not_pair_messages():
    def main():
        taken = []
        handles.torch_internals.gloo_of = lambda group: None
        handles.torch_internals.future_of = taken.append
        dist.get_backend = lambda group: "nccl"
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank(), tag=5)
        return taken, [call.tag for call in recorder.current_recorder().latest.values()]

    assert healthy(main) == [([], [0, 0])] * 2


def test_a_call_from_a_thread_of_torchs_gets_the_main_threads_line():
    def main():
        done = threading.Lock()
        done.acquire()
        # Nothing of the user's is on this thread's stack.
        work = map(operator.call, [dist.barrier, done.release])
        return _thread.start_new_thread(list, (work,)), done.acquire()

    assert ["done.acquire()" in source for source in outcome(main).calls["source"]] == [True, True]


def test_nothing_is_watched_while_a_graph_is_captured():
    def main():
        dist.barrier()
        recorder.pause_from(int)
        dist.all_reduce(torch.ones(1))
        recorder.resume_after(int)
        dist.barrier()
        return hasattr(torch.cuda.CUDAGraph.capture_begin, "__wrapped__")

    result = outcome(main)
    assert result.values == [True, True] and set(result.calls["op"]) == {"barrier"}


@pytest.mark.parametrize("name", ["wait_tensor", "wait_tensors"])
def test_a_hang_in_the_wait_for_a_functional_collective(name):
    if not hasattr(torch.ops._c10d_functional, name):
        pytest.skip("needs torch 2.15")

    def main():
        functional = torch.ops._c10d_functional
        if dist.get_rank() == 0:
            total = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD.group_name)
            getattr(functional, name)(total if name == "wait_tensor" else [total])

    assert "functional.all_reduce" in diagnose("deadlock", main).sites[0].source
