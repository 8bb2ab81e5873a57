"""The programs, their sizes, and how each side starts them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import inputs

from zerolink_mp._cli.bench.rows import OURS, TORCH, Contestant, Figure, Row

CACHED = Contestant(f"{OURS.name}, cached", factory="")
ARRAYS = Contestant(f"{TORCH.name}, as arrays", factory="")
STOCK = TORCH, ARRAYS
CONTESTANTS = (*STOCK, OURS, CACHED)

WHOLE, WORK = Figure("Whole run", "wall"), Figure("Main loop", "work")
CPU, SYSTEM = Figure("CPU time", "cpu"), Figure("CPU time in the kernel", "system")
MEMORY = Figure("Peak memory", "memory", "bytes")
EPOCHS = Figure("First epoch", "first_epoch"), Figure("Later epochs", "later_epoch")


@dataclass(frozen=True)
class Program:
    name: str
    label: str
    script: str
    make_input: Callable[[Path, int], list[str]]
    size: int
    quick_size: int
    """Both in the unit of `make_input`."""
    packages: tuple[str, ...] = ()
    flags: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {TORCH.name: (), OURS.name: ()})
    """The sides that take part, each with its further arguments."""
    imports_us: bool = False
    """Whether our side imports the package itself. Otherwise it starts under ``zerolink run``."""
    phases: tuple[Figure, ...] = ()
    tolerance: float = 0
    """How far a number of the result may differ between runs."""

    def row(self, quick: bool) -> Row:
        figures = (WHOLE, WORK, *self.phases, CPU, SYSTEM, MEMORY)
        return Row(self.name, self.script, figures, {"size": self.quick_size if quick else self.size}, (*self.flags,))


_ATARI = {"script": "atari.py", "make_input": inputs.number, "size": 250, "quick_size": 20}

PROGRAMS = (
    Program(
        "images",
        "Image training from JPEG files",
        "images.py",
        inputs.photos,
        size=384,
        quick_size=64,
        packages=("pillow",),
        flags={TORCH.name: (), OURS.name: (), CACHED.name: ("--cache",)},
        phases=EPOCHS,
    ),
    Program("text", "Hugging Face text embedding", "text.py", inputs.sentences, 192, 40, ("transformers",)),
    Program("audio", "`Pool` making spectrograms", "audio.py", inputs.recording, 480, 40),
    Program("atari", "gymnasium, Pong", **_ATARI, packages=("gymnasium", "ale-py")),
    Program(
        "atari-pipes",
        "gymnasium, Pong, `shared_memory=False`",
        **_ATARI,
        packages=("gymnasium", "ale-py"),
        flags=dict.fromkeys((TORCH.name, OURS.name), ("--no-shared-memory",)),
    ),
    Program(
        "service",
        "FastAPI service",
        "service.py",
        inputs.number,
        size=2000,
        quick_size=80,
        packages=("fastapi", "uvicorn"),
        flags={TORCH.name: ("--stock", "tensors"), ARRAYS.name: ("--stock", "arrays"), OURS.name: ()},
        imports_us=True,
        tolerance=1e-5,  # Rounding depends on the size of the batch that a request falls into.
    ),
    Program(
        "actors",
        "Actors and a learner",
        "actors.py",
        inputs.number,
        size=40_000,
        quick_size=2000,
        packages=("gymnasium",),
        flags={TORCH.name: ("--stock",), OURS.name: ()},
        imports_us=True,
    ),
)
