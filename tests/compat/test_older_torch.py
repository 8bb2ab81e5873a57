"""The ways that only an older torch takes, tried on whichever is installed."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import zerolink_mp as mp
from zerolink_mp._compat import probe, storages
from zerolink_mp._tensors import host

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize(
    ("version", "is_older"),
    [
        ("2.6.0+cu124", True),
        ("2.9.1", True),
        ("2.9.0a0+145a3a7bda.nv25.10", True),
        ("2.10.0a0+git1234", False),
        ("2.10.0.dev20251101+cu130", False),
        ("2.10a0", False),
        ("2.10.0.post3", False),
        ("3.0.0", False),
    ],
)
def test_a_build_counts_as_its_release(monkeypatch, version, is_older):
    monkeypatch.setattr(torch, "__version__", version)
    assert probe.is_before(2, 10) == is_older


def retried(part):
    probe._results.pop(part.replace("_", " "), None)
    return getattr(storages, part)()


def test_a_dlpack_table_in_its_early_form_is_passed_over_in_silence(monkeypatch, recwarn):
    monkeypatch.setattr(torch, "__version__", "2.10.0a0+git1234")
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", 1234, raising=False)
    assert (retried("dlpack_table"), storages.any_dlpack()) == (None, storages.dlpack_capsules())
    assert not recwarn


def test_a_mempool_that_would_free_slabs_with_cudafree_is_not_used(monkeypatch, recwarn):
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    monkeypatch.setattr(torch._C, "_cuda_releasePool", print, raising=False)
    monkeypatch.delattr(torch.cuda, "MemPoolContext", raising=False)
    assert retried("pool_release") is not None
    monkeypatch.setattr(torch.cuda, "MemPoolContext", object, raising=False)
    assert retried("pool_release") is None
    assert not recwarn


def test_a_send_in_the_middle_of_another_leaves_it_its_shape(monkeypatch):
    """A finalizer can run at the same point as this mode does."""

    class Interrupting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "stride":
                queue.put(inner)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(storages, "any_dlpack", storages.dlpack_capsules)
    host.Host()
    # Torch is asked about a view, where an ordinary tensor's fields are just read.
    queue, outer, inner = mp.Queue(), mp.empty(24).view(4, 6), mp.empty(6).view(2, 3)
    with Interrupting():
        queue.put(outer)
    assert [queue.get_nowait().shape for _ in range(queue.qsize())] == [(2, 3), (4, 6)]
