"""The public names, the submodules and the process-wide settings."""

import importlib
import inspect
import multiprocessing

import pytest
import torch.multiprocessing
from support import MODULE_NAME, mp, run_script

SUBMODULE_NAMES = {
    "pool": ["Pool", "clean_worker"],
    "queue": ["ConnectionWrapper", "Queue", "SimpleQueue"],
    "reductions": ["ForkingPickler", "StorageWeakRef", "init_reductions", "rebuild_tensor", "reduce_tensor"],
    "spawn": ["ProcessContext", "ProcessException", "ProcessExitedException", "ProcessRaisedException", "spawn"],
}


def test_every_public_name_of_torch_is_there():
    public = [name for name, value in vars(torch.multiprocessing).items() if name[0] != "_" and callable(value)]
    wanted = {*torch.multiprocessing.__all__, *public, "ENV_VAR_PARALLEL_START", "reductions"}
    assert {name for name in wanted if not hasattr(mp, name)} == set()


def test_star_import_gives_what_torch_gives():
    namespace = {}
    exec(f"from {MODULE_NAME} import *", namespace)
    assert set(torch.multiprocessing.__all__) <= set(namespace)


@pytest.mark.parametrize("submodule", SUBMODULE_NAMES)
def test_submodule_has_what_torch_defines_there(submodule):
    theirs = importlib.import_module(f"torch.multiprocessing.{submodule}")
    module = importlib.import_module(f"{MODULE_NAME}.{submodule}")
    defined = [n for n, v in vars(theirs).items() if n[0] != "_" and getattr(v, "__module__", "") == theirs.__name__]
    wanted = [name for name in SUBMODULE_NAMES[submodule] if hasattr(theirs, name)] + defined
    assert [name for name in wanted if not hasattr(module, name)] == []


def test_spawn_stays_a_function_after_its_submodule_is_imported():
    importlib.import_module(f"{MODULE_NAME}.spawn")
    assert inspect.isfunction(mp.spawn)


@pytest.mark.parametrize("name", ["spawn", "start_processes", "Queue", "JoinableQueue", "Pool", "Pipe", "get_context"])
def test_parameters_have_torchs_names_and_defaults(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = parameters(getattr(torch.multiprocessing, name))
    assert parameters(getattr(mp, name))[: len(theirs)] == theirs


def test_exceptions_are_the_ones_that_libraries_catch():
    for name in ("ProcessError", "TimeoutError", "AuthenticationError", "BufferTooShort"):
        assert getattr(mp, name) is getattr(multiprocessing, name)
    for name in ("ProcessExitedException", "ProcessRaisedException"):
        assert issubclass(getattr(mp, name), getattr(torch.multiprocessing, name))


def test_context_has_the_whole_interface(ctx):
    assert isinstance(ctx, multiprocessing.context.BaseContext)
    standard = multiprocessing.get_context(ctx.get_start_method())
    assert [name for name in dir(standard) if name[0] != "_" and not hasattr(ctx, name)] == []
    assert ctx.get_context() is ctx
    assert mp.get_context(ctx.get_start_method()) is ctx
    assert ctx.get_context("spawn") is mp.get_context("spawn")


def test_unknown_start_method_is_refused():
    with pytest.raises(ValueError, match="cannot find context"):
        mp.get_context("teleport")


def test_start_method_is_one_setting_with_the_standard_library():
    assert set(mp.get_all_start_methods()) == {"fork", "forkserver", "spawn"}
    mp.set_start_method("spawn", force=True)
    assert multiprocessing.get_start_method() == mp.get_context().get_start_method() == "spawn"
    multiprocessing.set_start_method("forkserver", force=True)
    assert mp.get_start_method() == mp.get_context().get_start_method() == "forkserver"
    with pytest.raises(RuntimeError, match="already been set"):
        mp.set_start_method("fork")


def test_sharing_strategy_is_one_setting_with_torch():
    assert mp.get_all_sharing_strategies() == {"file_descriptor", "file_system"}
    assert mp.get_sharing_strategy() == "file_descriptor"
    mp.set_sharing_strategy("file_system")
    assert mp.get_sharing_strategy() == torch.multiprocessing.get_sharing_strategy() == "file_system"
    with pytest.raises(AssertionError):
        mp.set_sharing_strategy("carrier_pigeon")


def test_torchs_reduction_functions_keep_their_results():
    tensor = torch.arange(6.0)[2:]
    rebuild, (cls, storage, metadata) = mp.reductions.reduce_tensor(tensor)
    assert (rebuild, cls, metadata) == (mp.reductions.rebuild_tensor, torch.Tensor, (2, (4,), (1,), False))
    assert torch.equal(rebuild(cls, storage, metadata), tensor)


def test_a_program_chooses_its_start_method_and_strategy_after_the_import():
    program = f"""
        import torch
        import {MODULE_NAME} as mp

        at_import = torch.ones(3).share_memory_()

        def work(inbox):
            inbox.get().add_(at_import)

        if __name__ == "__main__":
            assert mp.get_start_method(allow_none=True) is None
            mp.set_start_method("spawn")
            mp.set_sharing_strategy("file_system")
            inbox, tensor = mp.Queue(), torch.ones(3)
            child = mp.Process(target=work, args=(inbox,))
            child.start()
            inbox.put(tensor)
            child.join()
            print(child.exitcode, tensor.tolist())
    """
    assert run_script(program) == "0 [2.0, 2.0, 2.0]"
