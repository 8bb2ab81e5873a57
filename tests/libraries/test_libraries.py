"""The swapped import and the hook under other people's libraries. `tox -e libraries` installs them."""

import pytest
from support import run_script

QUIET = {"PYTHONWARNINGS": "ignore", "CUDA_VISIBLE_DEVICES": ""}

# Each program prints a result that must not depend on the module, and whether its tensors came through the pool.
PRELUDE = """
        import importlib, sys, torch
        from torch.utils.data import DataLoader, TensorDataset

        mp = importlib.import_module(sys.argv[1])
        hook = getattr(mp, "worker_init_fn", None)
        pooled = []

        def note(tensor):
            pooled.append(hasattr(mp, "is_pooled") and mp.is_pooled(tensor))

        def regression():
            torch.manual_seed(0)
            x = torch.rand(64, 4)
            data = TensorDataset(x, x.sum(1, keepdim=True))
            return DataLoader(data, batch_size=8, shuffle=True, num_workers=2, worker_init_fn=hook)
"""
REPORT = """
        if __name__ == "__main__":
            result = main()
            print(all(pooled) and bool(pooled), result)
"""

PROGRAMS = {
    "lightning": """
        import lightning, logging

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch, index):
                note(batch[0])
                return (self.layer(batch[0]) - batch[1]).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        def main():
            logging.disable()
            loader, model = regression(), Model()
            lightning.Trainer(max_epochs=2, accelerator="cpu", barebones=True).fit(model, loader)
            return model.layer.weight.tolist()
    """,
    "accelerate": """
        import accelerate, logging

        def main():
            logging.disable()
            loader, model, accelerator = regression(), torch.nn.Linear(4, 1), accelerate.Accelerator(cpu=True)
            model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
            for x, y in loader:
                note(x)
                optimizer.zero_grad()
                accelerator.backward((model(x) - y).square().mean())
                optimizer.step()
            return model.weight.tolist()
    """,
    "tensordict": """
        from tensordict import TensorDict

        def bump(inbox, outbox):
            shared, private, on_disk = inbox.get()
            for each in (shared, on_disk):
                each["inner", "b"].add_(1)
            outbox.put(private.apply(torch.neg))
            inbox.get()

        def main():
            def make():
                return TensorDict({"a": torch.arange(4.0), "inner": {"b": torch.zeros(4, 2)}}, [4])

            inbox, outbox = mp.Queue(), mp.Queue()
            child = mp.Process(target=bump, args=(inbox, outbox))
            child.start()
            shared, on_disk = make().share_memory_(), make().memmap_()
            inbox.put((shared, make(), on_disk))
            back = outbox.get(timeout=60)
            inbox.put(None)
            child.join()
            batches = list(DataLoader(make(), batch_size=2, num_workers=1, collate_fn=lambda rows: rows,
                                      worker_init_fn=hook))
            for tensor in (shared["a"], back["a"], batches[0]["a"]):
                note(tensor)
            sums = [each["inner", "b"].sum().item() for each in (shared, on_disk)]
            return shared.is_shared(), sums, back["a"].tolist(), [batch["a"].tolist() for batch in batches]
    """,
    "torchvision": """
        from torchvision import datasets, tv_tensors
        from torchvision.transforms import v2

        def main():
            torch.manual_seed(0)
            steps = [v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)]
            data = datasets.FakeData(8, (3, 32, 32), transform=v2.Compose(steps))
            boxes = [tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(8, 8))]
            seen = []
            for batch_size in (4, None):
                for images, _ in DataLoader(data, batch_size=batch_size, num_workers=2, worker_init_fn=hook):
                    note(images)
                    seen.append((type(images).__name__, images.sum().item()))
            (box,) = DataLoader(boxes, batch_size=None, num_workers=1, worker_init_fn=hook)
            return seen, type(box).__name__, box.canvas_size, box.tolist()
    """,
    "torch": """
        def shrink(x):
            return x.clone().resize_(2) + x.clone().resize_as_(x)[:2]

        def main():
            x = torch.arange(4.0).share_memory_()
            note(x)
            with torch._subclasses.FakeTensorMode():
                fake = torch.empty(2).resize_(5).shape
            mapped = torch.vmap(lambda row: row.clone().resize_(2))(x.view(2, 2))
            functional = torch.func.functionalize(shrink)(x)
            compiled = torch.compile(shrink, backend="eager")(x)
            return fake, [t.tolist() for t in (mapped, functional, compiled, torch.jit.script(shrink)(x))]
    """,
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("library", PROGRAMS)
def test_the_result_is_the_same_as_under_torch(library):
    pytest.importorskip(library)
    source = PRELUDE + PROGRAMS[library] + REPORT
    ours, theirs = (
        run_script(source, name, env=QUIET).split(" ", 1) for name in ("zerolink_mp", "torch.multiprocessing")
    )
    assert (ours[0], theirs[0]) == ("True", "False")
    assert ours[1] == theirs[1]
