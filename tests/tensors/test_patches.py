"""The methods that we replace pass for torch's own."""

import pytest
from support import run_script

# The import has to come after `originals`, so each check is a program of its own.
PROLOGUE = """
    import copy, inspect, pickle, sys
    import torch

    places = [(torch.Tensor, name) for name in ("share_memory_", "resize_", "resize_as_", "numpy", "__dlpack__")]
    names = "is_shared", "share_memory_", "_new_shared", "_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_"
    places += [(torch.UntypedStorage, name) for name in names]
    places += [(torch.cuda.CUDAGraph, "capture_begin")]
    originals = [getattr(*place) for place in places]
    overridable = torch.overrides.get_testing_overrides()

    torch.backends.cuda.is_built = lambda: True  # so that a CPU build gets those patches too
    vars(torch._C).setdefault("_cuda_getCurrentRawStream", None)
    import zerolink_mp as mp

    ours = [getattr(*place) for place in places]
    assert not any(mine is theirs for mine, theirs in zip(ours, originals))
"""

CHECKS = {
    "pickle by torch's names": """
    for method in ours:
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            stored = pickle.dumps(method, protocol)
            assert pickle.loads(stored) == method and b"zerolink" not in stored, method
        assert copy.deepcopy(method) == method
    assert pickle.loads(pickle.dumps(torch.ones(2).resize_))(3).shape == (3,)
    assert mp.is_pooled(pickle.loads(pickle.dumps(torch.Tensor.share_memory_))(torch.ones(2)))
    """,
    "look the same": """
    def looks(method):
        try:
            signature = inspect.signature(method)
        except ValueError:
            signature = None
        attributes = [getattr(method, f"__{name}__", None) for name in ("name", "qualname", "doc", "objclass")]
        return signature, attributes, inspect.isroutine(method), repr(method)

    for mine, theirs in zip(ours, originals):
        assert looks(mine) == looks(theirs), (looks(mine), looks(theirs))
    """,
    "are found in tables from before the import": """
    table = dict(zip(originals, places))

    class Recording(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function in overridable and function is getattr(torch.Tensor, function.__name__)
            return table[function][1]

    tensor = torch.ones(2).as_subclass(Recording)
    answers = tensor.share_memory_(), tensor.resize_(1), tensor.resize_as_(tensor), tensor.numpy()
    assert answers == ("share_memory_", "resize_", "resize_as_", "numpy")
    assert torch.Tensor.resize_ != torch.Tensor.resize_as_
    """,
}


@pytest.mark.parametrize("check", CHECKS)
def test_replaced_methods(check):
    assert run_script(PROLOGUE + CHECKS[check]) == ""
