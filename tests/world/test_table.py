import copy
import io
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import labkit
from labkit.common.files import anonymous_file

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's anonymous files")


def bytes_in_memory(table):
    """The kernel's own count of the pages behind the table, whichever process touched them."""
    return os.fstat(table.untyped_storage()._get_shared_fd()).st_blocks * 512


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
def test_a_table_is_a_shared_tensor_of_zeros(dtype):
    table = labkit.shared_table(5, 3, dtype)
    assert table.is_shared() and table.is_contiguous()
    torch.testing.assert_close(table, torch.zeros(5, 3, dtype=dtype))


@linux_only
def test_ranks_share_65_million_rows_and_pay_only_for_the_pages_that_they_touch():
    table = labkit.shared_table(65_000_000, 16)
    assert bytes_in_memory(table) == 0
    ids = torch.linspace(0, 64_999_999, 100, dtype=torch.double).long()

    def write_own_then_read_all():
        table[ids[dist.get_rank() :: 2]] = dist.get_rank() + 1.0
        dist.barrier()
        return table[ids]

    expected = torch.tensor([[1.0], [2.0]]).repeat(50, 16)
    for seen in [*labkit.run(write_own_then_read_all).values, table[ids]]:
        assert torch.equal(seen, expected)
    assert bytes_in_memory(table) == len(ids) * os.sysconf("SC_PAGE_SIZE")


@linux_only
def test_a_table_can_be_larger_than_dev_shm():
    """Mounts a /dev/shm of 1 MB that only the child process sees."""
    small_shm = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    small_shm += ['mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    code = (
        "import labkit, shutil; table = labkit.shared_table(500_000, 16).fill_(1); "
        "print(shutil.disk_usage('/dev/shm').total, int(table.count_nonzero()))"
    )
    child = subprocess.run([*small_shm, sys.executable, "-c", code], capture_output=True, text=True)
    assert child.stdout.split() == [str(2**20), "8000000"], child.stderr


@linux_only
@pytest.mark.parametrize("in_memory", [True, False], ids=["Linux", "as on macOS"])
def test_a_table_has_no_name_and_its_descriptor_goes_with_it(monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr(f"{anonymous_file.__module__}._memfd_create", None)
    table = labkit.shared_table(10, 4)
    link = f"/proc/self/fd/{table.untyped_storage()._get_shared_fd()}"
    assert os.readlink(link).startswith("/memfd:") == in_memory and os.stat(link).st_nlink == 0
    labkit.run(table.fill_, 1, ranks=1)
    assert table.all()
    del table
    assert not os.path.lexists(link)


LOOKUPS = {
    "brackets": lambda table, ids: table[ids],
    "assignment": lambda table, ids: table.__setitem__(ids, 1.0),
    "index_select": lambda table, ids: table.index_select(0, ids),
    "by keyword": lambda table, ids: torch.index_select(input=table, dim=0, index=ids),
    "index_add_": lambda table, ids: table.index_add_(0, ids, torch.ones(2, 4)),
    "embedding": lambda table, ids: F.embedding(ids[None].int(), table),
    "embedding_bag": lambda table, ids: F.embedding_bag(ids[None], table),
    "nn.Embedding": lambda table, ids: nn.Embedding.from_pretrained(table, freeze=False, sparse=True)(ids),
}


@pytest.mark.parametrize("bad", [1234, -1234])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_id_out_of_range_is_named(lookup, bad):
    with pytest.raises((IndexError, RuntimeError), match=f" {bad} "):
        LOOKUPS[lookup](labkit.shared_table(1000, 4), torch.tensor([1, bad]))


def test_an_id_out_of_range_is_named_in_a_rank():
    embedding = nn.Embedding.from_pretrained(labkit.shared_table(1000, 4))
    with labkit.expect("error") as caught:
        labkit.run(lambda: embedding(torch.tensor([1000 * dist.get_rank()])))
    assert "Rank 1 raised IndexError: Id 1000 is out of range for 1,000 rows" in caught.finding.summary


def test_a_rank_trains_the_table_through_an_embedding():
    table = labkit.shared_table(4, 2)
    embedding = nn.Embedding.from_pretrained(table, freeze=False, sparse=True).share_memory()

    def two_steps():
        optimizer = torch.optim.SGD(embedding.parameters(), lr=1.0)
        for _ in range(2):
            optimizer.zero_grad()
            embedding(torch.tensor([1, 1, 3])).sum().backward()
            optimizer.step()

    labkit.run(two_steps, ranks=1)
    assert table.tolist() == [[0, 0], [-4, -4], [0, 0], [-2, -2]]


def test_ddp_averages_the_gradients_of_a_table():
    def gradient():
        model = DistributedDataParallel(nn.Embedding.from_pretrained(labkit.shared_table(2, 1), freeze=False))
        model(torch.tensor([dist.get_rank()])).sum().backward()
        return model.module.weight.grad.tolist()

    assert labkit.run(gradient).values == [[[0.5], [0.5]]] * 2


def test_results_are_plain_tensors():
    table = labkit.shared_table(4, 2)
    assert {type(value) for value in (table[[0]], table + 1, table.clone(), table.sum())} == {torch.Tensor}


def test_a_deep_copy_is_private():
    embedding = nn.Embedding.from_pretrained(labkit.shared_table(4, 2), freeze=False)
    twin = copy.deepcopy(embedding)
    twin.weight.data.fill_(1)
    assert isinstance(twin.weight, nn.Parameter) and not embedding.weight.any()


def test_a_saved_table_loads_as_plain_torch():
    table = labkit.shared_table(4, 2).fill_(3)
    embedding, file = nn.Embedding.from_pretrained(table), io.BytesIO()
    torch.save([table, embedding.state_dict()["weight"], embedding.weight], file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert [type(value) for value in loaded] == [torch.Tensor, torch.Tensor, nn.Parameter]
    assert all(torch.equal(value, table) for value in loaded)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((0, 4), ValueError, "rows must be 1 or more"),
        ((65e6, 4), TypeError, "rows must be a whole number"),
        ((4, -1), ValueError, "dim must be 1 or more"),
        ((4, 4, "float32"), TypeError, "dtype must be a torch dtype"),
        ((10**18, 16), MemoryError, "Use fewer rows"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, words):
    with pytest.raises(kind, match=words):
        labkit.shared_table(*arguments)
