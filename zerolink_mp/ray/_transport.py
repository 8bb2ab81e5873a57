"""The Ray Direct Transport. It is one-sided: the sender describes its tensors once, and each receiver fetches them."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.exceptions import RayActorError, RayError
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._base.errors import LeaseExpiredError
from ..cuda import _current, _streams
from . import _by_value
from ._contents import take_apart
from ._parcels import Parcel, Shipment, claim, is_verifying, this_node

NAME = "zerolink"
# Ray gives every actor with a transport two threads of its own. Receiving runs on the first, so two actors that asked
# each other for a copy there would deadlock. Copies are therefore made on the second, which has this name. Ray uses it
# only to abort transfers, so it never waits.
_SPARE_THREAD = "_ray_system_error"

_shipments: dict[str, Shipment] = {}  # by object id, for as long as the reference is in scope

_current.follow_the_program()


def register() -> None:
    """Makes ``tensor_transport="zerolink"`` available. Call it before defining actors. It may be repeated."""
    with contextlib.suppress(ValueError):  # Ray's answer to a name that it knows
        register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)


@dataclass
class _Metadata(TensorTransportMetadata):  # type: ignore[misc, unused-ignore]
    parcel: Parcel | Exception | None = None
    actor: bytes | None = None
    """The sender's handle. It stays pickled until it is needed, because Ray loads metadata on its event loop."""
    visible_gpus: str | None = None


@functools.lru_cache(maxsize=1)
def _pickled_handle(actor_id: str | None) -> bytes | None:
    """This actor's own handle, or None outside an actor. It is a weak handle, so it does not keep the actor alive."""
    return pickle.dumps(ray.get_runtime_context().current_actor) if actor_id else None


def _copy_from_actor(actor: object, obj_id: str) -> Parcel | None:
    """Runs in the sending actor, on `_SPARE_THREAD`.

    The actor's own code may be capturing a CUDA graph meanwhile. Reading the GPU would invalidate that, so this waits.
    """
    if (shipment := _shipments.get(obj_id)) is None:
        return None
    on_gpu = any(tensor.is_cuda for tensor in shipment.contents.tensors)
    with _streams.between_captures() if on_gpu else contextlib.nullcontext():
        return shipment.by_value()


def _copy_from_pool(parcel: Parcel) -> Parcel | None:
    tensors = None if parcel.handles is None else claim(parcel.handles)
    return None if tensors is None else parcel._replace(handles=None, copy=_by_value.copy_of(tensors))


def _ask_for_copy(obj_id: str, parcel: Parcel, metadata: _Metadata) -> Parcel | None:
    if metadata.actor is not None:
        call = pickle.loads(metadata.actor).__ray_call__.options(concurrency_group=_SPARE_THREAD)
        return ray.get(call.remote(_copy_from_actor, obj_id))  # type: ignore[no-any-return]
    # The sender is no actor, and so cannot be called. A task on its node reads the tensors from its pool instead.
    assert parcel.handles is not None
    options: dict[str, Any] = {"scheduling_strategy": NodeAffinitySchedulingStrategy(parcel.handles.node, soft=False)}
    if metadata.visible_gpus is not None:
        variables = {"CUDA_VISIBLE_DEVICES": metadata.visible_gpus, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        options["runtime_env"] = {"env_vars": variables}
    copied: Parcel | None = ray.get(ray.remote(_copy_from_pool).options(num_cpus=0, **options).remote(parcel))
    return copied


def _visible_gpus() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))


def _receive(obj_id: str, metadata: _Metadata) -> list[torch.Tensor]:
    if not isinstance(parcel := metadata.parcel, Parcel):
        raise parcel or AssertionError("metadata without a parcel")
    contents, cause = parcel.open(), None
    if contents is None:
        try:
            copied = _ask_for_copy(obj_id, parcel, metadata)
        except RayError as error:
            if not isinstance(error, RayActorError):
                raise
            copied, cause = None, error
        if copied is None or (contents := copied.open()) is None:
            raise LeaseExpiredError(
                f"cannot receive the tensors of ObjectRef({obj_id}): the process that made them has ended, and they "
                "ended with it. Keep an actor alive until its results have been received, or make them again."
            ) from cause
    return contents.assemble()  # type: ignore[no-any-return]


class Transport(TensorTransportManager):  # type: ignore[misc, unused-ignore]
    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        """Otherwise Ray would kill the sender whenever a receiver died."""
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(self, src_actor: object, dst_actor: object, backend: str | None = None) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Any:
        on_gpu = any(tensor.is_cuda for tensor in rdt_object)
        metadata = _Metadata(
            tensor_meta=[(torch.Size() if tensor.is_nested else tensor.shape, tensor.dtype) for tensor in rdt_object],
            tensor_device="cuda" if on_gpu else "cpu",
            actor=_pickled_handle(ray.get_runtime_context().get_actor_id()),
        )
        try:
            shipment = _shipments.get(obj_id) or Shipment(take_apart(rdt_object), is_verifying())
            if metadata.actor is None:
                metadata.parcel = shipment.for_node(this_node())
                metadata.visible_gpus = _visible_gpus() if on_gpu else None
            else:
                metadata.parcel = shipment.by_handle()
        except Exception as error:
            # Raising here would leak the tensors: Ray has stored them already, and frees them only if it gets metadata.
            # So the error travels in the metadata, and the receiver raises it.
            metadata.parcel = error.with_traceback(None)
        else:
            _shipments[obj_id] = shipment
        return metadata

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        on_gpu = tensor_transport_metadata.tensor_device == "cuda"
        # In an actor this runs on a thread of Ray's, whose current GPU is not the one that the actor chose.
        with _current.as_the_program() if on_gpu else contextlib.nullcontext():
            tensors = _receive(obj_id, tensor_transport_metadata)
        if not target_buffers:
            return tensors
        with torch.no_grad():
            return [target.copy_(tensor) for target, tensor in zip(target_buffers, tensors, strict=True)]

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: object, communicator_metadata: object
    ) -> None:
        raise NotImplementedError("Ray never asks a one-sided transport to send")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: list[Any]) -> None:
        _shipments.pop(obj_id, None)

    def abort_transport(self, obj_id: str, communicator_metadata: object) -> None:
        """There is nothing to undo. A receiver waits only in ``ray.get``, which raises when the sender dies."""
