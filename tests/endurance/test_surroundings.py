"""Other kernels, overloaded cores, another user and awkward folder names."""

import os
import runpy
import stat
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from helpers import healthy
from kernels import Kernel

import labkit
from labkit.world.options import usable_cores

MISTAKES = Path(__file__).parents[1] / "watch" / "mistakes"
NOBODY = 65534
SESSION = """
import labkit, torch, torch.distributed as dist
from torch.utils.data import DataLoader
import neighbour

shared = torch.zeros(2).share_memory_()
def main():
    shared[dist.get_rank()] = sum(DataLoader(range(4), num_workers=1))
labkit.run(main)
print(shared.tolist())
for fn in (neighbour.hang, neighbour.crash):
    with labkit.expect("deadlock", "crash") as caught:
        labkit.run(fn)
    print(caught.finding.sites[0].source)
"""
NEIGHBOUR = """
import os
import torch.distributed as dist
def hang():
    dist.get_rank() or dist.barrier()
def crash():
    os.abort()
"""


def check_session(output):
    lines = output.splitlines()
    assert {"[6.0, 6.0]", "dist.get_rank() or dist.barrier()", "os.abort()"} <= set(lines), output


def test_two_kernels_side_by_side(tmp_path_factory):
    cell = """
        def main(rank, value):
            os.environ["MASTER_PORT"] = "12355"
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.all_reduce(total := torch.tensor(value))
            return total.item()
        totals = {{total for _ in range(40) for total in labkit.spawn(main, ({},)).values}}
    """
    with Kernel(tmp_path_factory.mktemp("first")) as first, Kernel(tmp_path_factory.mktemp("second")) as second:
        first.start(cell.format(1))
        second.start(cell.format(100))
        assert (first.wait().error, second.wait().error) == (None, None)
        assert (first.value("totals"), second.value("totals")) == ({2}, {200})


def test_no_false_alarm_on_overloaded_cores():
    programs = [runpy.run_path(str(path)) for path in sorted(MISTAKES.glob("ok_*.py")) if path.stem != "ok_slow_rank"]
    programs.append({"main": runpy.run_path(str(Path(__file__).with_name("large_gather.py")))["main"], "RANKS": 3})
    healthy(int)
    burn = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    burners = [
        subprocess.Popen([sys.executable, "-c", burn], start_new_session=True) for _ in range(4 * usable_cores())
    ]
    try:
        for program in programs * 2:
            healthy(program["main"], ranks=program["RANKS"])
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def test_a_folder_with_spaces_and_accents(tmp_path):
    folder = tmp_path / "cours d'été 数"
    folder.mkdir()
    (folder / "neighbour.py").write_text(NEIGHBOUR)
    with tempfile.TemporaryDirectory(prefix="é t ") as temporary:
        with Kernel(folder, env=os.environ | {"TMPDIR": temporary}) as kernel:
            check_session(kernel.run(SESSION).stdout)
        assert not list(Path(temporary).glob("labkit-*"))


def public_python():
    """This interpreter may be in root's home folder, which other users cannot enter."""
    for python in (Path(sys.executable), Path("/usr/bin/python{}.{}".format(*sys.version_info))):
        folders = [*python.parents, *python.resolve().parents]
        if python.exists() and all(folder.stat().st_mode & stat.S_IXOTH for folder in folders):
            return python
    pytest.skip("no interpreter of this version is open to other users")


@pytest.mark.skipif(os.getuid() != 0, reason="every other test already runs as a user other than root")
def test_a_user_other_than_root():
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        Path(home, "neighbour.py").write_text(NEIGHBOUR)
        as_nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": home}
        path = os.pathsep.join([sysconfig.get_path("purelib"), str(Path(labkit.__file__).parents[1])])
        as_nobody["env"] = {"HOME": home, "PYTHONPATH": path}
        done = subprocess.run(
            [public_python(), "-c", SESSION], capture_output=True, text=True, timeout=300, **as_nobody
        )
    assert done.returncode == 0, done.stderr
    check_session(done.stdout)
