"""Tensors and storages as kinds of the codec: how each is sent (`sending`), split and stored (`storing`)."""

import functools
from types import FunctionType
from typing import Any

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._base.calls import Call, Reduced
from .._codec import Aside, register
from .._compat import tensors as compat
from . import layouts, rebuild, sending, storing


def _split_tensor(owner: Aside, tensor: torch.Tensor) -> Any:
    """Sets aside only bare tensors: dense, of no subclass, and with no autograd, attributes or lazy flags.

    Any other tensor is reduced, by us or by torch's ordinary pickling, to bare ones or to storages.
    """
    with compat.without_overrides():
        if dense := layouts.is_dense(tensor) and layouts.has_storage(tensor):
            layouts.checked_span(tensor)
    if type(tensor) is not torch.Tensor or not (tensor.is_cpu or tensor.is_cuda):
        return NotImplemented
    if (lazy := tensor.is_conj() or tensor.is_neg()) or tensor.requires_grad or vars(tensor):
        if not dense and sending.reduce_sparse(tensor) is None:
            return NotImplemented
        bare = layouts.view(tensor.untyped_storage(), *layouts.Layout.of(tensor)) if lazy else tensor.detach()
        return sending.with_extras((rebuild.detached, (bare, tensor.requires_grad)), tensor, vars(tensor))
    # Torch's own pickle of a sparse tensor would leave each one that it rebuilds in a global list.
    return owner.set_aside(tensor) if dense else sending.reduce_sparse(tensor) or NotImplemented


def _split_storage(owner: Aside, storage: torch.UntypedStorage) -> Reduced:
    function, arguments = owner.set_aside(layouts.bytes_of(storage))
    return torch.Tensor.untyped_storage, (Call(function, *arguments),)


def _split_function(owner: Aside, function: FunctionType) -> Any:
    """One function that torch's pickles name works only inside ``torch.load``, so ours is named in its place."""
    theirs, ours = compat.newer_dtypes() or (None, None)
    return (functools.partial, (ours,)) if function is theirs else NotImplemented


def install() -> None:
    """Torch's reducers are named because a library may put them back, by running ``init_reductions()`` again.

    A library's own reducer for tensors stays, since its program may need it. Ours for storages then does the pooling.
    """
    send, torchs = sending.reduce_tensor, sending.torchs_reducer
    register(torch.Tensor, send=send, in_place_of=torchs, yields=True, split=_split_tensor, store=storing.store_tensor)
    register(torch.nn.Parameter, send=send, yields=True)
    torchs = torch_reductions.reduce_storage
    register(torch.UntypedStorage, send=sending.reduce_storage, in_place_of=torchs, split=_split_storage)
    register(torch.TypedStorage, split=lambda owner, storage: torch_reductions.reduce_typed_storage(storage))
    register(FunctionType, split=_split_function)
