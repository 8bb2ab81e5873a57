"""``ForkingPickler(file).dump()`` leaves a CUDA tensor to torch, unless it is in a slab already."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import mp

pytestmark = pytest.mark.tiers("sim", "gpu")


def bare_dump(obj):
    ForkingPickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


def values_of(data):
    return pickle.loads(data).tolist()


def test_private_tensor_stays_where_it_is_and_names_only_torch(pool, start_peer):
    peer, tensor = start_peer(), torch.arange(4.0).to("cuda")
    address, data = tensor.data_ptr(), bare_dump(tensor)
    assert b"zerolink_mp" not in data
    assert peer.call(values_of, data) == [0, 1, 2, 3]
    assert (tensor.data_ptr(), mp.stats().fallback_reasons) == (address, {"bare_dump": 1})


def test_pooled_tensor_goes_by_its_handle(pool, start_peer):
    peer, tensor = start_peer(), mp.empty(4, device="cuda").copy_(torch.arange(4.0))
    assert peer.call(values_of, bare_dump(tensor)) == [0, 1, 2, 3]
    assert mp.stats().fallbacks == 0
