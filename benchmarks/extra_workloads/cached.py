"""The second epoch over JPEG files, which torch decodes again and a CachedDataset has kept."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from workloads.payloads import CorruptMessageError
from workloads.timing import Effort, Figures
from workloads.transports import Transport

Sample = tuple[torch.Tensor, int]

_BATCH_SIZE = 64
_WORKERS = 2
_FILE_SIZE, _RESIZED, _CROPPED = (500, 375), 256, 224
# Shares no factor with the batch size, so that no two batches are alike.
_FILES = 101


def _write_photos(folder: Path) -> list[Path]:
    """Noise at several scales, which makes files of about 100 KiB, as ImageNet's are."""
    random, paths = numpy.random.default_rng(0), [folder / f"{number}.jpg" for number in range(_FILES)]
    for path in paths:
        layers = [Image.fromarray(random.integers(0, 256, (side, side, 3), numpy.uint8)) for side in (4, 32, 300)]
        mean = numpy.mean([layer.resize(_FILE_SIZE, Image.Resampling.BICUBIC) for layer in layers], 0)
        Image.fromarray(mean.astype(numpy.uint8)).save(path, quality=90)
    return paths


def _crop(sample: Sample) -> Sample:
    top, left = torch.randint(_RESIZED - _CROPPED + 1, (2,)).tolist()
    return sample[0][top : top + _CROPPED, left : left + _CROPPED], sample[1]


class _Photos(Dataset[Sample]):
    def __init__(self, paths: list[Path], length: int, transform: Callable[[Sample], Sample] | None = None) -> None:
        self._paths, self._length, self._transform = paths, length, transform

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        with Image.open(self._paths[index % _FILES]) as photo:
            resized = photo.convert("RGB").resize((_RESIZED, _RESIZED), Image.Resampling.BILINEAR)
        sample = torch.from_numpy(numpy.array(resized)), index
        return sample if self._transform is None else self._transform(sample)


def second_epoch(transport: Transport, effort: Effort) -> Figures:
    """Seconds per batch, with the start and the end of the workers included. Each read takes a new random crop."""
    length = (8 if effort.quick else 48) * _BATCH_SIZE
    with tempfile.TemporaryDirectory() as folder:
        paths = _write_photos(Path(folder))
        if hasattr(transport.mp, "CachedDataset"):
            dataset, make = transport.mp.CachedDataset(_Photos(paths, length), transform=_crop), transport.mp.DataLoader
        else:
            dataset, make = _Photos(paths, length, _crop), DataLoader
        loader = make(dataset, _BATCH_SIZE, True, num_workers=_WORKERS, multiprocessing_context=transport.start_method)
        for _ in range(2):
            start, seen = perf_counter(), []
            for images, indices in loader:
                transport.audit_tensors([images])
                seen.append((indices, images[0].clone()))
            seconds = perf_counter() - start
        _check(_Photos(paths, length), seen)
    return {"seconds": seconds / len(loader)}


def _check(photos: _Photos, seen: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each index came once, and the first image of each batch is a crop of the right photo."""
    if sorted(torch.cat([indices for indices, _ in seen]).tolist()) != list(range(len(photos))):
        raise CorruptMessageError(len(seen))
    for number, (indices, image) in enumerate(seen):
        crops = photos[int(indices[0])][0].unfold(0, _CROPPED, 1).unfold(1, _CROPPED, 1).permute(0, 1, 3, 4, 2)
        candidates = crops[(crops[:, :, 0] == image[0]).flatten(2).all(2)]
        if not any(torch.equal(crop, image) for crop in candidates):
            raise CorruptMessageError(number)
