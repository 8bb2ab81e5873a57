"""Each program's command-line arguments, and the seeded files that they name. Nothing here is on the clock."""

import random
from pathlib import Path

import numpy

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CLASSES, _PHOTO_SIZE, _AUDIO_RATE = 8, (500, 375), 16_000


def photos(folder: Path, count: int) -> list[str]:
    """Noise at several scales, which makes files of about 100 KiB, as ImageNet's are."""
    from PIL import Image

    numbers = numpy.random.default_rng(0)

    def noise(side: int) -> Image.Image:
        small = Image.fromarray(numbers.integers(0, 256, (side, side, 3), numpy.uint8))
        return small.resize(_PHOTO_SIZE, Image.Resampling.BICUBIC)

    patterns, grain = [noise(4) for _ in range(_CLASSES)], noise(300)
    for number in range(count):
        label = number % _CLASSES
        (folder / str(label)).mkdir(exist_ok=True)
        photo = Image.blend(Image.blend(patterns[label], noise(32), 1 / 2), grain, 1 / 3)
        photo.save(folder / str(label) / f"{number}.jpg", quality=90)
    return [str(folder)]


def sentences(folder: Path, count: int) -> list[str]:
    """Lines of 8 to 40 words from the model's vocabulary. The model is downloaded once, into Hugging Face's cache."""
    from huggingface_hub import snapshot_download

    model = snapshot_download(_MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "vocab.txt"])
    vocabulary = Path(model, "vocab.txt").read_text(encoding="utf-8").split()
    words, numbers = [word for word in vocabulary if word.isascii() and word.isalpha()], random.Random(0)
    lines = (" ".join(numbers.choices(words, k=numbers.randint(8, 40))) for _ in range(count))
    (path := folder / "lines.txt").write_text("\n".join(lines))
    return [str(path), model]


def recording(folder: Path, seconds: int) -> list[str]:
    """Noise whose loudness changes each second, so that no two clips are alike."""
    numbers = numpy.random.default_rng(0)
    samples = numbers.standard_normal((seconds, _AUDIO_RATE), numpy.float32)
    samples *= numbers.random((seconds, 1), numpy.float32)
    numpy.save(path := folder / "recording.npy", samples.ravel())
    return [str(path)]


def number(folder: Path, count: int) -> list[str]:
    return [str(count)]
