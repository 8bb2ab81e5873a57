"""Where there can be no pool, the package stands in for torch's."""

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


def test_the_cuda_package_and_the_command_import_without_unix():
    source = f"""
        import os, psutil, sys, torch
        {WITHOUT_UNIX}
        import zerolink_mp.cuda, zerolink_mp._cli
        print(zerolink_mp.cuda.vmm.CudaError.__name__)
    """
    assert run_script(source).split() == ["CudaError"]
