"""Where there can be no pool, the package stands in for torch's."""

from pathlib import Path

import pytest
from support import run_script

pytestmark = pytest.mark.isolated

WITHOUT_UNIX = (
    "sys.platform = 'freebsd14'; sys.modules.update(fcntl=None, resource=None); "
    "del os.register_at_fork, os.eventfd, os.sysconf; vars(os).pop('memfd_create', None)"
)
SETBACKS = {
    "another system": ("sys.platform = 'freebsd14'", 0),
    "no Unix calls": (WITHOUT_UNIX, 0),
    "no extension": ("sys.modules['zerolink_mp._native'] = None", 1),
    "no memfd": ("def refuse(*_): raise PermissionError(1, 'filtered')\n        os.memfd_create = refuse", 1),
}


@pytest.mark.parametrize(("setback", "warnings"), SETBACKS.values(), ids=SETBACKS)
def test_tensors_go_the_way_of_torch(setback, warnings):
    source = f"""
        import multiprocessing.queues, os, sys, torch, warnings
        {setback}
        with warnings.catch_warnings(record=True) as caught:
            import zerolink_mp as mp
        from zerolink_mp import *
        queue, tensor = mp.Queue(), mp.share(mp.empty(4)).fill_(1)
        queue.put(tensor)
        got = queue.get(timeout=30)
        is_standard = type(queue).put is multiprocessing.queues.Queue.put
        print(is_standard, got.data_ptr() == tensor.data_ptr(), mp.is_pooled(got))
        print(len(caught), mp.stats().live_bytes)
    """
    assert run_script(source).split() == ["True", "True", "False", str(warnings), "0"]


ADDITIONS = """
    import asyncio, concurrent.futures, multiprocessing.connection, multiprocessing.synchronize, warnings
    import multiprocessing.popen_fork, multiprocessing.sharedctypes, os, psutil, pytest, queue, sys, torch
    {setback}
    with warnings.catch_warnings(record=True):
        import zerolink_mp as mp
    warnings.simplefilter("error", RuntimeWarning)
    mp.set_start_method("fork")
    fork = mp.get_context("fork")

    def refuses(name, call, *args, **keywords):
        with pytest.raises(RuntimeError, match=rf"^{{name}}.* needs .*pool, which is off.*ZEROLINK_DISABLE"):
            call(*args, **keywords)

    standard = multiprocessing.Queue, multiprocessing.context.ForkContext.Pool, torch.utils.data.DataLoader.__iter__
    mp.install()
    assert standard == (
        multiprocessing.Queue, multiprocessing.context.ForkContext.Pool, torch.utils.data.DataLoader.__iter__
    )

    with mp.use_pool():
        tensor = torch.ones(4096)
    assert not tensor.is_shared()

    cached = mp.CachedDataset([torch.tensor(n) for n in range(4)], "1M", transform=torch.neg, name="numbers")
    batches = iter(mp.DataLoader(cached, 2, num_workers=1, retries=5))
    assert type(batches).__module__ == "torch.utils.data.dataloader"
    assert [batch.tolist() for batch in batches] == [[0, -1], [-2, -3]]

    for channel in (mp.Queue(), fork.JoinableQueue()):
        pytest.raises(queue.Empty, channel.get_many, 2, timeout=0)
        channel.put(1)
        assert multiprocessing.connection.wait([channel], 30) == [channel]
        refuses("claim", channel.claim)
        refuses("get_async", asyncio.run, channel.get_async())
        refuses("put_async", asyncio.run, channel.put_async(2))
        assert channel.get_many(2) == [1]

    near, far = mp.Pipe()
    with mp.Lock(), mp.Condition():
        near.send(mp.Value("i", 3).value)
    assert far.recv() == 3

    with mp.ProcessPoolExecutor(1, fork, retries=0, task_timeout=None) as executor:
        assert list(executor.map(abs, [-1, -2])) == [1, 2]
        pytest.raises(concurrent.futures.BrokenExecutor, executor.submit(os._exit, 1).result)
    with mp.Pool(1, retries=0) as pool:
        assert pool.map(abs, [-1]) == [1]

    refuses("retries", mp.Pool, retries=1)
    refuses("retries", mp.ProcessPoolExecutor, retries=1)
    refuses("task_timeout", mp.ProcessPoolExecutor, task_timeout=1)
    refuses("open_queue", mp.open_queue, "jobs")
    refuses("Topic", mp.Topic)
    refuses("Topic", mp.Topic, "weights")
    refuses("empty_array", mp.empty_array, 3)
    assert issubclass(mp.WorkerDiedError, Exception)

    from zerolink_mp._cli import main
    main(["run", sys.argv[1], "--", "two words"])
"""
SWITCHED_OFF = "os.environ['ZEROLINK_DISABLE'] = '1'"


@pytest.mark.parametrize(
    "setback",
    [
        SWITCHED_OFF,
        WITHOUT_UNIX,
        pytest.param(SETBACKS["no extension"][0], marks=pytest.mark.slow),
        "sys.path.append(sys.argv[2]); import seccomp; seccomp.refuse('set_robust_list')",
    ],
    ids=["switched off", "no Unix calls", "no extension", "a refused call"],
)
def test_each_addition_is_its_standard_counterpart_or_says_what_it_needs(setback, tmp_path):
    (program := tmp_path / "program.py").write_text("import sys; print(sys.argv[1:])")
    assert run_script(ADDITIONS.format(setback=setback), program, Path(__file__).parent) == "['--', 'two words']"


def test_the_cuda_package_and_the_command_import_without_unix():
    source = f"""
        import os, psutil, sys, torch
        {WITHOUT_UNIX}
        import zerolink_mp.cuda, zerolink_mp._cli
        print(zerolink_mp.cuda.vmm.CudaError.__name__)
    """
    assert run_script(source).split() == ["CudaError"]
