import ctypes
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, ship_by_value, sources
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel as DDP

ship_by_value(__name__)


def parts(size, dtype=torch.float32):
    return [torch.ones(size, dtype=dtype) for _ in range(dist.get_world_size())]


def on_root(value):
    return value if dist.get_rank() == 0 else None


COLLECTIVES = {
    "all_reduce": lambda size: dist.all_reduce(torch.ones(size)),
    "broadcast": lambda size: dist.broadcast(torch.ones(size), 0),
    "reduce": lambda size: dist.reduce(torch.ones(size), 0),
    "gather": lambda size: dist.gather(torch.ones(size), on_root(parts(size)), 0),
    "scatter": lambda size: dist.scatter(torch.ones(size), on_root(parts(size)), 0),
    "all_gather": lambda size: dist.all_gather(parts(size), torch.ones(size)),
    "all_gather_into_tensor": lambda size: dist.all_gather_into_tensor(torch.cat(parts(size)), torch.ones(size)),
    "reduce_scatter": lambda size: dist.reduce_scatter(torch.ones(size), parts(size)),
    "reduce_scatter_tensor": lambda size: dist.reduce_scatter_tensor(torch.ones(size), torch.cat(parts(size))),
    "all_to_all_single": lambda size: dist.all_to_all_single(torch.cat(parts(size)), torch.cat(parts(size))),
}


@pytest.mark.parametrize("op", COLLECTIVES)
def test_sizes_differ_on_one_of_three_ranks(op):
    call = COLLECTIVES[op]

    def main():
        call(4)
        call(2 if dist.get_rank() == 2 else 4)

    finding = diagnose("mismatch", main, ranks=3)
    assert "after 1 matching call:" in finding.summary
    assert ("splits" if op == "all_to_all_single" else "size") in finding.summary
    assert 2 in sources(finding) and len(finding.sites) >= 2
    assert all(f"{op} #2" in site.doing for site in finding.sites)


def test_different_operations_are_blamed_and_not_their_sizes():
    def main():
        if dist.get_rank() == 3:
            dist.broadcast(torch.ones(2), 0)
        else:
            dist.all_reduce(torch.ones(3))

    finding = diagnose("mismatch", main, ranks=4)
    assert finding.summary.endswith("disagree on the operation.")
    assert sources(finding)[3] == "dist.broadcast(torch.ones(2), 0)"


def test_a_subgroup_names_its_root_as_a_rank_of_the_world():
    def main():
        group = dist.new_group([1, 3])
        if dist.get_rank() % 2:
            dist.broadcast(torch.ones(1), dist.get_rank(), group=group)

    finding = diagnose("mismatch", main, ranks=4)
    assert "ranks 1 and 3 disagree on the root" in finding.summary
    assert all(f"root {site.rank}" in site.doing and "[1, 3]" in site.doing for site in finding.sites)


@pytest.mark.parametrize("first", [0, 1], ids=["sender first", "receiver first"])
@pytest.mark.parametrize("buffer", [torch.ones(2), torch.ones(8), torch.ones(4).int()], ids=["small", "large", "int"])
def test_a_message_that_does_not_fit_its_buffer(first, buffer):
    begun = multiprocessing.get_context("spawn").Event()

    def main():
        if dist.get_rank() != first:
            begun.wait()
        work = dist.isend(torch.ones(4), 1) if dist.get_rank() == 0 else dist.irecv(buffer, 0)
        begun.set()
        work.wait()

    finding = diagnose("mismatch", main)
    assert ("size" if buffer.is_floating_point() else "dtype") in finding.summary
    assert [site.doing.split()[0] for site in finding.sites] == ["send", "recv"]


def test_all_to_all_splits_that_do_not_meet():
    def main():
        sends, expects = [([1, 2], [1, 3]), ([2, 1], [2, 1])][dist.get_rank()]
        dist.all_to_all_single(torch.empty(sum(expects)), torch.ones(sum(sends)), expects, sends)

    finding = diagnose("mismatch", main)
    assert "splits" in finding.summary
    assert "sends [1, 2], expects [1, 3]" in finding.sites[0].doing


def test_functional_collectives():
    def main():
        return functional.all_reduce(torch.ones(2 + dist.get_rank()), "sum", dist.group.WORLD).tolist()

    finding = diagnose("mismatch", main)
    assert all("functional.all_reduce(" in source for source in sources(finding).values())


def test_a_dense_tensor_meets_a_sparse_one():
    def main():
        dist.all_reduce(torch.eye(2).to_sparse() if dist.get_rank() else torch.eye(2))

    assert "dtype" in diagnose("mismatch", main).summary


def test_a_rank_that_holds_the_gil_is_still_in_the_report():
    begun = multiprocessing.get_context("spawn").Event()

    def main():
        if dist.get_rank() == 0:
            work = dist.all_reduce(torch.ones(1, dtype=torch.int64), async_op=True)
            begun.set()
            ctypes.PyDLL(None).sleep(600)
            work.wait()
        begun.wait()
        dist.all_reduce(torch.ones(1))

    finding = diagnose("mismatch", main)
    assert "ranks 0 and 1 disagree on the dtype" in finding.summary


def test_two_models_updated_on_different_schedules():
    def main():
        models = [DDP(nn.Linear(2, width)) for width in (2, 3)]
        models[dist.get_rank()](torch.ones(1, 2)).sum().backward()

    finding = diagnose("mismatch", main)
    assert all("DDP gradients" in site.doing for site in finding.sites)
    assert "what all ranks share" in finding.hint


def test_groups_made_in_different_orders():
    def main():
        members = [[0, 1], [0, 1, 2]]
        for ranks in members if dist.get_rank() else reversed(members):
            dist.new_group(ranks)

    finding = diagnose("mismatch", main, ranks=3)
    assert "group membership" in finding.summary and "same order" in finding.hint
