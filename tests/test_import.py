"""What importing the package does, and does not do, to a program."""

import re
from pathlib import Path

import pytest
import torch
from support import run_script

pytestmark = pytest.mark.isolated


def test_import_starts_nothing_and_prints_nothing():
    program = """
        import multiprocessing, os, sys, warnings
        import psutil, torch

        def state():
            me = psutil.Process()
            return me.children(), me.num_threads(), torch.cuda.is_initialized(), multiprocessing.get_start_method(True)

        before, functions = state(), dict(vars(torch.multiprocessing.reductions))
        warnings.simplefilter("error")
        import zerolink_mp

        assert state() == before, (state(), before)
        assert vars(torch.multiprocessing.reductions) == functions
        assert not {"rich", "ray", "prometheus_client", "_native"} & set(sys.modules)
    """
    assert run_script(program) == ""


CHANGED_BY_IMPORT = """
    import inspect, multiprocessing.popen_fork, multiprocessing.queues, multiprocessing.spawn, sys, warnings
    from multiprocessing.reduction import ForkingPickler
    import torch

    warnings.simplefilter("ignore")
    modules = [module for name, module in sys.modules.items() if inspect.ismodule(module) and "main__" not in name]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    tables = [*map(vars, {*modules, *classes}), ForkingPickler._extra_reducers]
    copies = list(map(dict, tables))
    import zerolink_mp

    for table, copy in zip(tables, copies):
        for key, value in table.items():
            if copy.get(key, copy) is not value and not inspect.ismodule(value) and key != "__warningregistry__":
                print(getattr(key, "__name__", key))
"""


def test_the_manual_lists_just_what_the_import_changes():
    manual = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| (.*?) \| (.*?) \|", manual.partition("## What the import changes")[2], re.M)
    applies = [what for of, what in rows if torch.backends.cuda.is_built() or "CUDA" not in of]
    assert set(run_script(CHANGED_BY_IMPORT).split()) == set(re.findall(r"(\w+)`", " ".join(applies)))


def test_import_with_the_pool_off_changes_nothing():
    assert run_script(CHANGED_BY_IMPORT, env={"ZEROLINK_DISABLE": "1"}) == ""


def test_names_that_load_on_first_use_are_listed_before_it():
    program = """
        import sys
        import zerolink_mp as mp

        assert set(mp.__all__) <= set(dir(mp))
        assert not {"zerolink_mp._sharing.publishing", "zerolink_mp._data.shared_list"} & set(sys.modules)
        from zerolink_mp import *

        assert publish is mp.publish and list(SharedList([1])) == [1]
    """
    assert run_script(program) == ""


def test_disabled_package_behaves_as_torch_and_keeps_its_own_calls():
    program = """
        import multiprocessing.queues
        from multiprocessing.reduction import ForkingPickler
        import torch
        import zerolink_mp as mp

        assert ForkingPickler._extra_reducers[torch.Tensor] is torch.multiprocessing.reductions.reduce_tensor
        mp.set_start_method("fork")
        queue, tensor = mp.Queue(), torch.zeros(3)
        assert type(queue).put is multiprocessing.queues.Queue.put
        child = mp.get_context("fork").Process(target=lambda: queue.get().add_(1))
        child.start()
        queue.put(tensor)
        child.join()
        tensors = [tensor, mp.empty(3), mp.empty_like(tensor), mp.share(torch.ones(3)), mp.empty_async(3).result()]
        assert all(t.is_shared() and not mp.is_pooled(t) for t in tensors)
        mp.configure(limit="1G")
        mp.empty_cache()
        mp.reserve(1 << 20).result()
        loader = torch.utils.data.DataLoader(range(4), 4, num_workers=1, worker_init_fn=mp.worker_init_fn)
        print(tensor.tolist(), [batch.tolist() for batch in loader], mp.stats().live_bytes)
    """
    assert run_script(program, env={"ZEROLINK_DISABLE": "1"}) == "[1.0, 1.0, 1.0] [[0, 1, 2, 3]] 0"


def test_spawned_child_with_no_use_for_torch_does_not_import_it():
    program = """
        import multiprocessing, sys

        def report():
            print("torch" in sys.modules)

        if __name__ == "__main__":
            import zerolink_mp as mp

            tensor = mp.empty(3)
            child = multiprocessing.get_context("spawn").Process(target=report)
            child.start()
            child.join()
    """
    assert run_script(program) == "False"


def test_process_made_before_the_import_joins_the_family():
    program = """
        import multiprocessing

        def report():
            import zerolink_mp as mp

            print(mp.stats().live_bytes >> 20)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=report)
            import zerolink_mp as mp

            tensor = mp.empty(1 << 20)
            child.start()
            child.join()
    """
    assert run_script(program) == "4"


def test_fork_server_that_preloads_the_package_serves_the_family():
    program = """
        import zerolink_mp as mp

        def report():
            print(mp.stats().live_bytes >> 20)

        if __name__ == "__main__":
            ctx, tensor = mp.get_context("forkserver"), mp.empty(1 << 20)
            ctx.set_forkserver_preload(["zerolink_mp"])
            for _ in range(2):
                child = ctx.Process(target=report)
                child.start()
                child.join()
    """
    assert run_script(program).split() == ["4", "4"]
