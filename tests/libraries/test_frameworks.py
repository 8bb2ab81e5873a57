"""`zerolink run` under other people's frameworks. `tox -e libraries` installs them.

Each program runs in a network namespace that has only loopback, because torch's store listens on every interface.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)

OFFLINE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
OFFLINE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
PYTHON = [sys.executable]
RUN = [*PYTHON, "-c", "import _zerolink_mp_command as command; raise SystemExit(command.main())", "run"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
ACCELERATE = ["-m", "accelerate.commands.launch"]

MANUAL = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
RECIPES = dict(re.findall(r"^### (.*?)\n(.*?)(?=^#+ |\Z)", MANUAL, re.M | re.S))


@pytest.fixture(autouse=True, scope="module")
def namespaces():
    with contextlib.suppress(FileNotFoundError):
        if not subprocess.run([*OFFLINE, "true"]).returncode:
            return
    pytest.skip("needs unshare and ip, and root or user namespaces")


def run(folder, source, command):
    """Runs train.py there. Returns what it wrote to stderr, and what each of its ranks reported."""
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*OFFLINE, *command], cwd=folder, env=os.environ | ENVIRONMENT, process_group=0, **pipes
    ) as job:
        try:
            output, errors = job.communicate(timeout=280)
        except BaseException:
            os.killpg(job.pid, signal.SIGTERM)  # a launcher passes this on to its ranks
            raise
    assert job.returncode == 0, output + errors
    return errors, [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


@pytest.mark.parametrize("title", RECIPES)
def test_the_recipe_runs(title, tmp_path):
    (command,) = re.findall(r"`zerolink run ([^`]*)`", RECIPES[title])
    (source,) = re.findall(r"^```python\n(.*?)^```", RECIPES[title], re.M | re.S)
    run(tmp_path, source, [*RUN, *command.split()])


def test_the_sample_of_install_runs(tmp_path):
    run(tmp_path, re.findall(r"^```python\n(.*?)^```", MANUAL, re.M | re.S)[0], [*PYTHON, "train.py"])


# No program imports zerolink_mp. Where it has been installed, the first worker to read sample 9 is killed.
PRELUDE = """
    import json, os, pathlib, signal, sys
    import torch
    from torch.utils.data import DataLoader

    mp = sys.modules.get("zerolink_mp")
    pooled = []
    torch.manual_seed(0)

    def note(tensor):
        pooled.append(bool(mp and mp.is_pooled(tensor)))

    def report(result, rank=0):
        pathlib.Path(f"rank{rank}.json").write_text(json.dumps([bool(pooled) and all(pooled), result]))

    class Augmented(torch.utils.data.Dataset):
        def __init__(self, make=lambda index: torch.rand(4) + index / 64):
            self.make = make

        def __len__(self):
            return 64

        def __getitem__(self, index):
            if mp and index == 9 and not os.path.exists("killed"):
                os.mkdir("killed")
                os.kill(os.getpid(), signal.SIGKILL)
            return self.make(index)
"""

TRAINER = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Noting(Trainer):
        def training_step(self, model, inputs, *rest):
            note(inputs["input_ids"])
            return super().training_step(model, inputs, *rest)

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    texts = Augmented(lambda index: dict.fromkeys(("input_ids", "labels"), torch.randint(64, (16,))))
    settings = TrainingArguments("out", dataloader_num_workers=2, num_train_epochs=2, report_to="none", use_cpu=True)
    Noting(model, settings, train_dataset=texts).train()
    report(model.lm_head.weight.tolist())
"""
LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            note(batch)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning.seed_everything(0, workers=True)
    loader, model = DataLoader(Augmented(), 8, shuffle=True, num_workers=2, persistent_workers=True), Model()
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    trainer.fit(model, loader)
    report(model.layer.weight.tolist(), trainer.global_rank)
"""
ACCELERATED = """
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
    loader = DataLoader(Augmented(), 8, shuffle=True, num_workers=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for epoch in (loader, accelerator.skip_first_batches(loader, 3)):
        for batch in epoch:
            note(batch)
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
    report(model.weight.tolist())
"""
DISTRIBUTED = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer, sampler = torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DistributedSampler(Augmented())
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in DataLoader(Augmented(), 8, sampler=sampler, num_workers=2):
            note(batch)
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    report(model.module.weight.tolist(), torch.distributed.get_rank())
    torch.distributed.destroy_process_group()
"""


def program(source):
    return textwrap.dedent(PRELUDE + source)


@pytest.mark.parametrize(
    ("source", "launcher", "ranks"),
    [
        pytest.param(TRAINER, [], 1, id="trainer"),
        pytest.param(LIGHTNING, [], 2, id="lightning"),
        pytest.param(ACCELERATED, ACCELERATE, 1, id="accelerate"),
        pytest.param(DISTRIBUTED, TORCHRUN, 2, id="torchrun"),
    ],
)
def test_training_outlives_a_worker_and_ends_with_the_same_weights(source, launcher, ranks, tmp_path):
    errors, ours = run(tmp_path / "ours", program(source), [*RUN, *launcher, "train.py"])
    _, theirs = run(tmp_path / "theirs", program(source), [*PYTHON, *launcher, "train.py"])
    assert "SIGKILL" in errors and (tmp_path / "ours/killed").exists()
    assert [pooled for pooled, _ in ours + theirs] == [True] * ranks + [False] * ranks
    assert [weights for _, weights in ours] == [weights for _, weights in theirs]


def test_the_ranks_of_torchrun_share_one_cache(tmp_path, name):
    source = f"""
    def decode(index):
        with open("decoded", "a") as log:
            log.write(f"{{index}} ")
        return torch.full((3, 64, 64), index)

    torch.distributed.init_process_group("gloo")
    dataset = mp.CachedDataset(Augmented(decode), name={name!r})
    sampler, seen = torch.utils.data.DistributedSampler(dataset), set()
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches = torch.cat(list(DataLoader(dataset, 8, sampler=sampler, num_workers=2)))
        assert torch.equal(batches, torch.tensor(list(sampler)).view(-1, 1, 1, 1).expand_as(batches))
        seen.update(sampler)
        torch.distributed.barrier()
    report(len(seen), torch.distributed.get_rank())
    torch.distributed.destroy_process_group()
    """
    _, ranks = run(tmp_path, program(source), [*RUN, *TORCHRUN, "train.py"])
    assert sorted(map(int, (tmp_path / "decoded").read_text().split())) == list(range(64))
    assert [seen > 32 for _, seen in ranks] == [True, True]


STATEFUL = """
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.position, self.random = 0, None

        def __iter__(self):
            self.random = self.random or torch.Generator().manual_seed(torch.utils.data.get_worker_info().id)
            while self.position < 24:
                self.position += 1
                yield torch.rand(2, generator=self.random)

        def state_dict(self):
            return {"position": self.position, "random": self.random and self.random.get_state()}

        def load_state_dict(self, state):
            self.position = state["position"]
            self.random = None if state["random"] is None else torch.Generator().set_state(state["random"])

    def loaders():
        yield StatefulDataLoader(torch.arange(64), 4, shuffle=True, num_workers=2, persistent_workers=True)
        yield StatefulDataLoader(Stream(), 4, num_workers=2)

    def values(batches):
        return [note(batch) or batch.tolist() for batch in batches]

    results = []
    for number, (loader, resumed) in enumerate(zip(loaders(), loaders())):
        batches = iter(loader)
        head = values(next(batches) for _ in range(5))
        torch.save(loader.state_dict(), f"{number}.pt")
        rest = values(batches)
        for folder in sys.argv[1:]:
            resumed.load_state_dict(torch.load(f"{folder}/{number}.pt", weights_only=False))
            assert values(resumed) == rest and rest
        results.append(head + rest)
    report(results)
"""


def test_a_stateful_loader_resumes_exactly_from_a_state_that_was_saved_either_way(tmp_path):
    _, [ours] = run(tmp_path / "ours", program(STATEFUL), [*RUN, "train.py", "."])
    _, [theirs] = run(tmp_path / "theirs", program(STATEFUL), [*PYTHON, "train.py", ".", "../ours"])
    _, [again] = run(tmp_path / "again", program(STATEFUL), [*RUN, "train.py", "../theirs"])
    assert (ours[0], theirs[0]) == (True, False) and ours[1] == theirs[1] == again[1]


VECTORS = """
import json, pathlib, zlib
import gymnasium, numpy

class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (210, 160, 3), numpy.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        if action == 2:
            raise KeyError("no such move")
        return self.np_random.integers(0, 256, (210, 160, 3), numpy.uint8), float(action), False, False, {}

if __name__ == "__main__":
    makers, results = set(), []
    for method, shared in [("fork", True), ("fork", False), ("spawn", True), ("forkserver", False)]:
        vector = gymnasium.vector.AsyncVectorEnv([Screen] * 2, shared_memory=shared, context=method)
        makers.update(type(end).__module__.split(".")[0] for end in (*vector.parent_pipes, vector.error_queue))
        results.append(zlib.crc32(vector.reset(seed=0)[0]))
        results += [zlib.crc32(vector.step([step % 2, 1])[0]) for step in range(20)]
        try:
            vector.step([0, 2])
        except KeyError as error:
            results.append(str(error))
        vector.close(terminate=True)
    pathlib.Path("rank0.json").write_text(json.dumps([sorted(makers), results]))
"""


def test_vector_environments_step_and_fail_the_same(tmp_path):
    _, [ours] = run(tmp_path / "ours", VECTORS, [*RUN, "train.py"])
    _, [theirs] = run(tmp_path / "theirs", VECTORS, [*PYTHON, "train.py"])
    assert (ours[0], theirs[0]) == (["zerolink_mp"], ["multiprocessing"])
    assert ours[1] == theirs[1] and sum("no such move" in str(result) for result in ours[1]) == 4
