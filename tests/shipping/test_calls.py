"""What travels to the ranks and back, and what is shared."""

import dataclasses
import enum
import functools
import importlib
import multiprocessing
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import PATIENCE, diagnose, healthy, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit

ship_by_value(__name__)
SHARED, PRIVATE = torch.zeros(2).share_memory_(), torch.zeros(2)


def test_a_tensor_is_shared_exactly_when_the_user_shared_it():
    shared = [torch.zeros(2).share_memory_() for _ in range(2)]
    private = [torch.zeros(2) for _ in range(2)]
    in_closure = shared[1], private[1]

    def main(*arguments):
        for tensor in (*arguments, *in_closure, SHARED, PRIVATE):
            tensor[dist.get_rank()] = 1

    healthy(main, shared[0], private[0])
    assert [tensor.tolist() for tensor in (*shared, SHARED)] == [[1, 1]] * 3
    assert not any(tensor.any() or tensor.is_shared() for tensor in (*private, PRIVATE))


@pytest.mark.parametrize("share", [False, True])
def test_views_and_tied_weights_stay_together(share):
    table, model = torch.zeros(2, 3), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    if share:
        table.share_memory_()

    def main(table, column):
        column.fill_(5)
        return table, column, model

    ((table_back, column_back, model_back),) = healthy(main, table, table[:, 1], ranks=1)
    assert table_back.tolist() == [[0, 5, 0]] * 2 and table.any() == share
    assert column_back.zero_() is column_back and not table_back.any()
    assert table.any() == share  # what comes back is a copy
    assert model_back[1].weight is model_back[0].weight


def test_hundreds_of_shared_tensors():
    tensors = [torch.zeros(1).share_memory_() for _ in range(400)]
    healthy(lambda: [tensor.add_(1) for tensor in tensors[dist.get_rank() :: 2]])
    assert torch.cat(tensors).eq(1).all()


def test_gradients_travel_and_are_shared_only_if_they_were():
    early, late = nn.Linear(1, 1), nn.Linear(1, 1).share_memory()
    for model in (early, late):
        model(torch.ones(1)).backward()
    early.share_memory()

    def main():
        return [model.bias.grad.add_(1).item() for model in (early, late)]

    assert healthy(main, ranks=1) == [[2.0, 2.0]]
    assert (early.bias.grad.item(), late.bias.grad.item()) == (2.0, 1.0)


def test_tensors_shared_through_files(tmp_path):
    mapped = torch.from_file(str(tmp_path / "table"), shared=True, size=2)
    healthy(lambda: mapped[dist.get_rank()].fill_(3))
    assert mapped.tolist() == [3, 3]


def test_tensors_of_every_sort_come_back_equal():
    tensors = [
        *(torch.arange(3).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex64, torch.uint16)),
        *(torch.empty(0, 2), torch.tensor(1.5), torch.eye(2).to_sparse(), torch.ones(2, requires_grad=True) * 2),
        torch.from_numpy(torch.arange(4.0).numpy()[1:]),
    ]
    ((back, meta),) = healthy(lambda *given: given, tensors, torch.ones(2, device="meta"), ranks=1)
    torch.testing.assert_close(back, tensors)
    assert meta.is_meta


def test_a_ddp_wrapper_comes_back_as_its_module():
    first, second = healthy(lambda: DDP(nn.Linear(2, 2)))
    assert type(first) is nn.Linear and torch.equal(first.weight, second.weight)


def test_classes_come_back_as_themselves_and_unharmed():
    scale = [2]

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour

        def scaled(self):
            return scale[0]

    method = Point.scaled
    (point,) = healthy(lambda: Point(Colour.RED), ranks=1)
    scale[0] = 3
    assert point == Point(Colour.RED) and Point.scaled is method and point.scaled() == 3


def test_locks_barriers_events_values_and_pipes():
    context = multiprocessing.get_context("spawn")
    lock, barrier, event = context.Lock(), context.Barrier(3), context.Event()
    count, seen, (ours, theirs) = context.Value("i"), context.Array("d", 3), context.Pipe()

    def main():
        for _ in range(100):
            with lock:
                count.value += 1
        barrier.wait()
        seen[dist.get_rank()] = count.value
        if dist.get_rank() == 0:
            event.set()
            theirs.send("hello")

    healthy(main, ranks=3)
    assert count.value == 300 and seen[:] == [300] * 3 and event.is_set() and ours.recv() == "hello"


def test_a_queue_loses_nothing_when_its_rank_ends():
    queue, received = multiprocessing.get_context("spawn").Queue(), []
    reader = threading.Thread(target=lambda: received.extend(queue.get() for _ in range(4000)), daemon=True)
    reader.start()
    healthy(lambda: [queue.put((dist.get_rank(), item)) for item in range(2000)])
    reader.join(PATIENCE)
    assert len(set(received)) == 4000


def test_a_tensor_on_a_queue_can_be_fetched_after_its_sender_has_returned():
    context = multiprocessing.get_context("spawn")
    queue, sent = context.Queue(), context.Event()

    def main():
        if dist.get_rank() == 0:
            queue.put(torch.arange(3))
            return sent.set()
        sent.wait()
        return queue.get().tolist()

    assert healthy(main) == [None, [0, 1, 2]]


def test_a_lock_of_the_fork_context_says_how_to_make_one_that_travels():
    lock = multiprocessing.get_context("fork").Lock()
    with pytest.raises(TypeError, match=r"variable 'lock'.*get_context\('spawn'\)"):
        labkit.run(lambda: lock)


GUARDS = [threading.Lock()]


def guarded():
    return GUARDS


def test_what_cannot_be_pickled_is_named():
    model = nn.Linear(1, 1)
    model.stream = (item for item in range(3))
    with pytest.raises(TypeError, match=r"argument 'config' > \['model'\] > \.stream \(generator\)"):
        labkit.run(lambda config: None, {"model": model})
    with pytest.raises(TypeError, match=r"argument 'config' > \['model'\] > \.stream \(generator\)"):
        labkit.spawn(lambda rank, config: None, ({"model": model},))
    with pytest.raises(TypeError, match=r"global 'GUARDS' > \[0\] \(lock\).*inside the function"):
        labkit.run(lambda: guarded())
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        with warnings.catch_warnings(action="ignore"):
            script = torch.jit.script(nn.Identity())
        with pytest.raises(TypeError, match=r"variable 'script' \(RecursiveScriptModule\)|variable 'script' > "):
            labkit.run(lambda: script)
    finding = diagnose("error", lambda: {"log": threading.Lock()})
    assert "the returned value > ['log'] (lock)" in finding.summary


@pytest.fixture
def module(tmp_path, monkeypatch):
    source = "import torch\nTOTAL = torch.zeros(2).share_memory_()\ndef mark(rank):\n    TOTAL[rank] = 1\n"
    (tmp_path / "users_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("users_module")
    del sys.modules["users_module"]


def test_a_shared_global_of_an_imported_module(module):
    labkit.spawn(module.mark)
    assert module.TOTAL.tolist() == [1, 1]


def test_a_module_that_the_ranks_cannot_import_travels_whole(module, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[1:])
    labkit.spawn(module.mark)
    assert module.TOTAL.tolist() == [1, 1]


def fit(rank, held, data):
    model = held["models"][0]
    model(data).sum().backward()
    if rank == 0:
        model.weight.data -= model.weight.grad
        PRIVATE.add_(1)


@pytest.mark.filterwarnings("error:labkit")
def test_spawn_shares_the_tensors_in_its_arguments_and_nothing_else():
    model, data = nn.Linear(2, 1), torch.ones(2)
    model(data).sum().backward()
    before = model.weight.clone()
    labkit.spawn(fit, ({"models": [model]}, data))
    assert torch.equal(model.weight, before - 2) and data.is_shared()
    assert model.weight.grad.tolist() == [[1, 1]] and not PRIVATE.any()


def test_spawn_shares_what_a_partial_holds_and_leaves_a_memmap_in_its_file(tmp_path):
    def mark(counts, rank, mapped, _sparse, _empty):
        counts[rank] = mapped[rank] = 1

    counts, mapped = torch.zeros(2), np.memmap(tmp_path / "rows", "float32", "w+", shape=2)
    labkit.spawn(functools.partial(mark, counts), (torch.from_numpy(mapped), torch.eye(2).to_sparse(), torch.empty(0)))
    assert counts.tolist() == [1, 1]
    assert mapped.tolist() == [1, 1] or sys.platform != "linux"
