"""A dry run of pickling, which sends nothing and moves nothing."""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

registered_reducers: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Surveyor(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(_Nowhere(), pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            self.tensors.append(obj)
            return tuple, ()
        # The registered reducers have effects, such as handing out a descriptor.
        return (tuple, ()) if type(obj) in registered_reducers else NotImplemented


def tensors_in(obj: object) -> list[torch.Tensor] | None:
    """The tensors that pickling `obj` would meet, or None if it cannot be pickled."""
    surveyor = _Surveyor()
    try:
        surveyor.dump(obj)
    except Exception:
        return None
    return surveyor.tensors


def can_be_sent(obj: object) -> bool:
    tensors = tensors_in(obj)
    return tensors is not None and all(tensor.is_leaf for tensor in tensors)
