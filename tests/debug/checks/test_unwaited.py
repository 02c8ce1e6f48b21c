import weakref

import torch
import torch.distributed as dist
from helpers import diagnose, healthy, outcome, ship_by_value, sources
from torch.multiprocessing.reductions import StorageWeakRef

ship_by_value(__name__)


def test_handles_dropped_in_a_loop_make_one_finding():
    def main():
        for _ in range(300):
            dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier()

    finding = diagnose("unwaited", main, ranks=3)
    assert sources(finding) == dict.fromkeys(range(3), "dist.all_reduce(torch.ones(1), async_op=True)")


def test_only_the_rank_that_forgot_is_named():
    def main():
        work = dist.broadcast(torch.ones(1), 0, async_op=True)
        if dist.get_rank() == 0:
            work.wait()
        dist.barrier()

    assert list(sources(diagnose("unwaited", main))) == [1]


def test_many_dropped_sends_to_a_late_receiver_do_not_hang():
    def main():
        for _ in range(300 if dist.get_rank() == 0 else 0):
            dist.isend(torch.ones(1), 1)
        dist.barrier()
        for _ in range(300 if dist.get_rank() == 1 else 0):
            dist.recv(torch.ones(1), 0)

    assert sources(diagnose("unwaited", main)) == {0: "dist.isend(torch.ones(1), 1)"}


def test_every_way_of_waiting_counts():
    def main():
        tensors = torch.ones(203, 1)
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        works.pop().get_future().then(lambda future: future.value()).wait()
        polled = works.pop()
        while not polled.is_completed():
            pass
        torch.futures.wait_all([works.pop().get_future()])
        for work in works:
            work.wait()
        return tensors.unique().tolist()

    assert healthy(main) == [[2.0]] * 2


def test_a_tensor_is_freed_once_its_call_has_ended():
    def main():
        tensor = torch.ones(4)
        storage, wrapper = StorageWeakRef(tensor.untyped_storage()), weakref.ref(tensor)
        dist.send(tensor, 1) if dist.get_rank() == 0 else dist.recv(tensor, 0)
        del tensor
        return storage.expired() and wrapper() is None

    assert healthy(main) == [True, True]


def test_it_is_kept_beside_the_error_that_it_causes():
    def main():
        dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier()
        if dist.get_rank():
            raise ValueError("the sum is wrong")

    assert [finding.kind for finding in outcome(main).findings] == ["error", "unwaited"]


def test_a_handle_that_an_error_kept_from_its_wait_is_not_blamed():
    def main():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        raise ValueError(bool(work))

    diagnose("error", main)
