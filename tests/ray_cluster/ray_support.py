"""What the Ray tests run in actors. Workers import this module by name."""

import contextlib
import gc
import os
from pathlib import Path

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import PATIENCE_S, wait_until

import zerolink_mp as mp
import zerolink_mp.ray
from zerolink_mp._memory import discovery

GPUS = {"sim": 2, "gpu": None}.get(os.environ.get("ZEROLINK_TEST_CUDA"), 0)

zerolink_mp.ray.register()
_kept = {}
gc.freeze()  # The leak checks collect often, and need not walk all of torch.


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="zerolink")
    def send(self, function, *arguments):
        return function(*arguments)

    def call(self, function, *arguments):
        return function(*arguments)


def start_actor(node, **options):
    return Actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False), **options).remote()


def when_ready(actors):
    ray.get([actor.call.remote(forget) for actor in actors.values()])
    return actors


def call(actor, function, *arguments):
    return ray.get(actor.call.remote(function, *arguments), timeout=PATIENCE_S)


def keep(value, name="value"):
    _kept[name] = value
    return value


def hold(value):
    _kept["value"] = value


def recall(name="value"):
    return _kept[name]


def forget():
    _kept.clear()


def own_stats(device="cpu"):
    gc.collect()
    return mp.stats(device)


def fallbacks(actor, reason):
    return call(actor, own_stats).fallback_reasons.get(reason, 0)


def wait_for_empty_pool(actor, device="cpu"):
    gc.collect()
    wait_until(
        lambda: call(actor, own_stats, device).live_bytes == 0, 15, describe=lambda: call(actor, own_stats, device)
    )


def live_bytes(group):
    gc.collect()
    by_worker = {index: s.live_bytes for workers in group.stats().values() for index, s in workers.items()}
    return by_worker | {"driver": mp.stats().live_bytes}


def pool_id():
    return mp._memory.home().id


def visible_pools():
    """The bytes of memory behind each pool that some process of this machine has open, as the kernel counts them."""
    found = {}
    for pool, path in discovery.open_descriptors():
        with contextlib.suppress(OSError):
            found[pool] = os.stat(path).st_blocks * 512
    return found


def place_of(tensor):
    """The file and the offset in it that the kernel maps at a tensor's address."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, offset, _, _, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return " ".join(name), int(offset, 16) + tensor.data_ptr() - start
    raise LookupError("the tensor's address is not mapped")


def pattern(count, seed=0):
    return torch.randint(
        -(2**31), 2**31 - 1, (count,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed)
    )


class Tagged(torch.Tensor):
    pass


def every_kind():
    """The same values in every process."""
    base = torch.arange(240, dtype=torch.float32).reshape(4, 6, 10)
    labelled = torch.ones(3)
    labelled.label = {"weight": torch.arange(2)}
    complex_values = torch.complex(torch.arange(4.0), torch.arange(4.0) + 1)
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint16)
    return {str(dtype): torch.arange(7).to(dtype) for dtype in dtypes} | {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "transposed": base.clone().permute(2, 0, 1),
        "slice": base.clone()[3, 1::2, 3:7],
        "expanded": torch.arange(3.0).expand(5, 3),
        "nine dimensions": torch.arange(512).reshape([2] * 9),
        "conjugate": complex_values.conj(),
        "negative": complex_values.clone().conj().imag,
        "leaf": torch.ones(3, requires_grad=True),
        "not a leaf": torch.ones(3, requires_grad=True) * 2,
        "parameter": torch.nn.Parameter(base.clone()),
        "subclass": base.clone().as_subclass(Tagged),
        "attributes": labelled,
        "coo": torch.eye(4).to_sparse(),
        "coo leaf": torch.eye(4).to_sparse().requires_grad_(),
        "csr": torch.eye(4).to_sparse_csr(),
        "bsc": torch.eye(4).to_sparse_bsc(2),
        "quantized": torch.quantize_per_tensor(base, 2.0, 3, torch.quint8),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.arange(3.0)]),
        "meta": torch.empty(2, 3, device="meta"),
        "from a buffer": torch.frombuffer(bytearray(range(16)), dtype=torch.int16),
    }


def _plain(tensor):
    tensor = tensor.detach()
    if tensor.is_meta:
        return tuple(tensor.shape)
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    if tensor.layout != torch.strided:
        return tensor.to_dense().tolist()
    return (tensor.dequantize() if tensor.is_quantized else tensor).tolist(), tensor.stride()


def describe(tensors):
    """All that a program can tell about each of a dict's tensors, as plain Python values."""
    return {
        name: (
            *map(str, (type(t), t.dtype, t.layout, t.device)),
            *(t.requires_grad, t.is_conj(), t.is_neg()),
            repr(vars(t)),
            _plain(t),
        )
        for name, t in tensors.items()
    }
