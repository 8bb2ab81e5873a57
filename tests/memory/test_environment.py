"""Small /dev/shm, low resource limits, and programs that close every descriptor."""

import os
import re
import resource
import shutil
import subprocess

import pytest
import torch
from support import (
    MIB,
    PATIENCE_S,
    finish,
    keep,
    read,
    run_script,
    send_to_self,
    start,
    values_in,
    wait_for_live_bytes,
)
from torch.utils.data import DataLoader

import zerolink_mp as mp

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def with_private_shm(size):
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    return prefix


def test_batches_larger_than_dev_shm_arrive():
    program = """
        import os, shutil
        import torch
        import zerolink_mp as mp

        mp.set_start_method("fork")
        rows = [torch.tensor(float(i)).expand(9 << 20) for i in range(6)]
        loader = torch.utils.data.DataLoader(rows, 2, num_workers=1, worker_init_fn=mp.worker_init_fn, timeout=40)
        batches = list(loader)
        files = [name for name in os.listdir("/dev/shm") if not name.startswith("__KMP")]  # those are OpenMP's
        print(shutil.disk_usage("/dev/shm").total >> 20, batches[0].nbytes >> 20, files)
        print([(int(batch.min()), int(batch.max())) for batch in batches])
    """
    assert run_script(program, prefix=with_private_shm("64m")) == "64 72 []\n[(0, 1), (2, 3), (4, 5)]"


@pytest.mark.parametrize("ctx", [mp.get_context("fork"), "fork"], ids=["our queues", "hook alone"])
def test_kept_batches_fit_in_256_descriptors(ctx):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    rows = [torch.full((2048,), i) for i in range(1200)]
    options = {"num_workers": 2, "worker_init_fn": mp.worker_init_fn, "timeout": PATIENCE_S}
    batches = list(DataLoader(rows, multiprocessing_context=ctx, **options))
    assert [values_in(batch) for batch in batches] == [[i] for i in range(1200)]


@pytest.mark.parametrize("ulimit", ["-v 16000000", "-f 1000000"])
def test_pool_fits_itself_into_a_ulimit(ulimit):
    program = """
        import pytest, torch
        import zerolink_mp as mp

        ctx = mp.get_context("fork")
        queue = ctx.Queue()
        child = ctx.Process(target=lambda: queue.put(torch.ones(4 << 20)))
        child.start()
        tensor = queue.get(timeout=40)
        child.join()
        with pytest.raises(mp.PoolExhaustedError):
            mp.empty(1 << 33)
        print(mp.is_pooled(tensor), tensor.min().item())
    """
    assert run_script(program, prefix=["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"]) == "True 1.0"


def close_everything():
    os.closerange(3, resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def test_member_that_closes_every_descriptor_keeps_its_leases(fork):
    # Semaphores need no descriptor.
    closed, scribbled = fork.Event(), fork.Event()

    def hold():
        tensor = mp.empty(MIB).fill_(1)
        close_everything()
        closed.set()
        assert scribbled.wait(PATIENCE_S)
        assert values_in(tensor) == [1]

    child = start(fork, hold)
    assert closed.wait(PATIENCE_S)
    assert mp.stats().live_bytes == 4 * MIB
    mp.empty(MIB).fill_(2)
    scribbled.set()
    finish(child)
    wait_for_live_bytes(0)


def test_member_that_closed_every_descriptor_harms_neither_peers_nor_the_files_it_opens_next(fork, peer, tmp_path):
    peer.call(keep, tensor=torch.ones(MIB))
    queue, path = fork.Queue(), tmp_path / "innocent"
    path.write_bytes(b"x" * MIB)

    def carry_on():
        close_everything()
        for _ in range(64):
            os.open(path, os.O_RDWR)
        mp.stats()
        send_to_self(torch.zeros(4 * MIB))
        mp.empty_cache()
        queue.put(torch.full((MIB,), 2))

    child = start(fork, carry_on)
    finish(child)
    assert (values_in(queue.get_nowait()), peer.call(read, "tensor")) == ([2], [1])
    assert path.read_bytes() == b"x" * MIB


def test_programs_that_we_start_inherit_nothing_of_the_pool():
    tensor = mp.empty(MIB)
    listing = subprocess.run(["ls", "-l", "/proc/self/fd"], close_fds=False, capture_output=True, text=True).stdout
    assert "pipe:" in listing
    assert "memfd" not in listing
    del tensor
    assert mp.stats().live_bytes == 0


def test_pool_is_left_out_of_core_dumps():
    tensor = mp.empty(MIB)
    with open("/proc/self/smaps") as smaps:
        for line in smaps:
            if bounds := re.match(r"([0-9a-f]+)-([0-9a-f]+) ", line):
                inside = int(bounds[1], 16) <= tensor.data_ptr() < int(bounds[2], 16)
            elif inside and line.startswith("VmFlags:"):
                break
    assert inside
    assert "dd" in line.split()


def test_a_python_without_memfd_create_gets_a_pool_and_names():
    source = """
        import errno, os, torch
        for name in [name for name in vars(os) if name.startswith(("memfd_", "MFD_"))]:
            delattr(os, name)
        import zerolink_mp as mp
        from zerolink_mp._base import memfd
        from zerolink_mp._memory import home
        queue, name = mp.Queue(), f"old-libc-{os.getpid()}"
        queue.put(torch.ones(2))
        with mp.publish(name, queue.get()):
            got = mp.attach(name, writable=True)
            print(got.sum().item(), mp.is_pooled(got), os.get_inheritable(home().descriptor()))
        try:
            memfd.create("x" * 300)
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    assert run_script(source).split() == ["2.0", "True", "False", "EINVAL"]
