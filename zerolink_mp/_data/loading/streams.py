"""Saving and restoring the place of an IterableDataset, in a worker."""

from __future__ import annotations

import ctypes
import pickle
import re
import sys
import time
import zlib
from typing import Any

import torch

from . import datasets, generators
from .history import Snapshot

_WORK_PER_SNAPSHOT = 50  # snapshots take at most one part in so many of a worker's time

# The stages of a Hugging Face dataset that resume exactly. A shuffle does not: it loses the samples in its buffer.
_EXACT_STAGES = re.compile(
    r"(|Arrow|RebatchedArrow|Formatted|Mapped|Filtered|Skip|Take|Repeat|Step"
    r"|(Cycling|RandomlyCycling|VerticallyConcatenated)MultiSources)ExamplesIterable|SelectColumnsIterable"
)


def _has_state(obj: object) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def _stages(last: Any) -> list[Any]:
    inner = getattr(last, "ex_iterables", [last.ex_iterable] if hasattr(last, "ex_iterable") else [])
    return [last, *(stage for each in inner for stage in _stages(each))]


class Stream:
    """As in torchdata, the state may be the dataset's, its iterator's, or both."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._iterator, self._iterator_state = dataset, None, None
        hugging_face = getattr(sys.modules.get("datasets"), "IterableDataset", ())
        self._hugging_faces = [each for each in datasets.within(dataset) if isinstance(each, hugging_face)]
        stages = [stage for each in self._hugging_faces for stage in _stages(getattr(each, "_ex_iterable", None))]
        self._loses_samples = not all(_EXACT_STAGES.fullmatch(type(stage).__name__) for stage in stages)
        # A batched map() resumes by mapping its last batch again, which gives the same only if nothing is random.
        self._unused_generators = generators.save() if any(getattr(each, "batched", 0) for each in stages) else None
        self._loaded: list[tuple[Any, Any, Any]] = []
        self._next_snapshot_at = 0.0
        self.starts_each_epoch_afresh = isinstance(dataset, hugging_face)

    @property
    def has_state(self) -> bool:
        return _has_state(self._dataset) or _has_state(self._iterator)

    def load(self, state: bytes) -> None:
        """Before ``iter(dataset)``."""
        of_dataset, self._iterator_state = pickle.loads(state)
        if _has_state(self._dataset):
            before = [(each, vars(each).get("_starting_state_dict")) for each in self._hugging_faces]
            self._dataset.load_state_dict(of_dataset)
            self._loaded = [(each, start, vars(each).get("_state_dict")) for each, start in before]

    def begin(self, iterator: Any, loaded_generators: bytes | None) -> None:
        """After each ``iter(dataset)``."""
        self._iterator, self._next_snapshot_at = iterator, 0.0
        if (state := self._iterator_state) is not None:
            self._iterator_state = None
            assert loaded_generators is not None
            generators.restore(loaded_generators)  # making the iterator may have drawn from them
            iterator.load_state_dict(*state)

    def forget_loaded(self, even_unused: bool) -> None:
        """Hugging Face's datasets begin at a loaded state in every later pass too, which would skip samples."""
        for entry in list(self._loaded):
            dataset, start, state = entry
            if even_unused or vars(dataset).get("_state_dict") is not state:
                dataset.load_state_dict(start)
                self._loaded = [other for other in self._loaded if other is not entry]

    def snapshot_if_due(self, batch: object) -> Snapshot | None:
        if (start := time.monotonic()) < self._next_snapshot_at:
            return None
        start_cpu, state = time.thread_time(), self._state()
        is_exact = not self._loses_samples and self._unused_generators in (None, generators.save())
        snapshot = Snapshot(pickle.dumps(state) if is_exact else None, (_digest(batch), _digest(state)))
        self._next_snapshot_at = start + _WORK_PER_SNAPSHOT * (time.thread_time() - start_cpu)
        return snapshot

    def compare(self, batch: object, snapshot: Snapshot) -> tuple[bool, bool]:
        """Whether the batch and the state are as they were for the worker that died."""
        return _digest(batch) == snapshot.digests[0], _digest(self._state()) == snapshot.digests[1]

    def _state(self) -> tuple[Any, Any]:
        dataset, iterator = self._dataset, self._iterator
        of_iterator = (iterator.state_dict(),) if iterator is not dataset and _has_state(iterator) else None  # type: ignore[attr-defined]
        return dataset.state_dict() if _has_state(dataset) else None, of_iterator


class _Digest:
    value = 0

    def write(self, part: Any) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(part).raw(), self.value)


class _Digester(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A tensor's own pickle has its address in it."""
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        dense = obj.detach().to_dense().cpu().contiguous()
        values = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.data_ptr() else b""
        return tuple, ((tuple(dense.shape), zlib.crc32(values)),)


def _digest(obj: object) -> int | None:
    digester = _Digester(digest := _Digest(), 5)
    digester.fast = True  # without the memo, so that equal objects count the same whether or not they are one
    try:
        digester.dump(obj)
    except Exception:
        return None
    return digest.value
