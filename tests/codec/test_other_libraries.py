"""Other libraries wrap torch's reducers and ForkingPickler, load through a list of allowed names, and compile."""

import copyreg
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import fill, keep, run_script, send_to_self, values_in

import zerolink_mp as mp

WRAPPED_REDUCER = """
    import functools, multiprocessing, sys, torch, torch.multiprocessing.reductions as reductions
    original, calls = reductions.reduce_tensor, []

    @functools.wraps(original)
    def wrapper(tensor):
        calls.append(None)
        function, (cls, storage, metadata) = original(tensor)
        return function, (cls, storage, metadata)

    for step in sys.argv[1:]:
        if step == "wrap":
            reductions.reduce_tensor = wrapper
        elif step == "import":
            import zerolink_mp as mp
        else:
            (reductions if step == "init" else mp.reductions).init_reductions()

    pipes, queues = [multiprocessing.Pipe(), mp.Pipe()], [mp.Queue(), mp.SimpleQueue()]
    for put, get in [(a.send, b.recv) for a, b in pipes] + [(queue.put, queue.get) for queue in queues]:
        for sent in torch.ones(3), torch.nn.Parameter(torch.ones(3)), torch.ones(0):
            put(sent)
            got = get()
            got.data.add_(1)
            assert type(got) is type(sent) and sent.tolist() == [2] * len(sent)
            assert mp.is_pooled(got) or not len(got)
    print(len(calls))
"""


@pytest.mark.parametrize(
    "steps",
    [
        "wrap import",
        "wrap init import",
        "wrap import init",
        "import wrap",
        "import wrap init",
        "import wrap our_init",
    ],
)
def test_wrapper_of_torchs_reducer_runs_just_when_it_would_under_torch(steps):
    assert run_script(WRAPPED_REDUCER, *steps.split()) == ("12" if "init" in steps else "0")


def test_methods_of_forking_pickler_that_were_wrapped_before_the_import_still_run():
    program = """
        import torch
        from multiprocessing.reduction import ForkingPickler
        dumps, dump, calls = ForkingPickler.dumps, ForkingPickler.dump, []
        ForkingPickler.dumps = staticmethod(lambda obj: calls.append("dumps") or dumps(obj))
        ForkingPickler.dump = lambda self, obj: calls.append("dump") or dump(self, obj)
        import zerolink_mp as mp
        here, there = mp.Pipe()
        here.send(torch.ones(3))
        print(mp.is_pooled(there.recv()), *calls)
    """
    assert run_script(program) == "True dumps dump"


@pytest.mark.parametrize("method", ["__init__", "dump"])
def test_method_of_forking_pickler_that_is_wrapped_later_runs(monkeypatch, method):
    original, calls = getattr(ForkingPickler, method), []
    monkeypatch.setattr(ForkingPickler, method, lambda *arguments: calls.append(1) or original(*arguments))
    assert mp.is_pooled(send_to_self(torch.ones(3)))
    assert calls == [1]


class Registered:
    pass


def test_forking_picklers_table_wins_over_that_of_copyreg():
    queue = mp.Queue()
    for register, name in (copyreg.pickle, "copyreg"), (ForkingPickler.register, "forking"):
        register(Registered, lambda obj, name=name: (str, (name,)))
        queue.put(Registered())
        assert (send_to_self(Registered()), queue.get()) == (name, name)


class Strict(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.split(".")[0] in ("torch", "builtins", "collections", "multiprocessing"), module
        return super().find_class(module, name)


def bare_dump(obj):
    ForkingPickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


def keep_strictly(data):
    keep(**Strict(io.BytesIO(data)).load())


def test_bare_dump_leaves_a_private_tensor_to_torch(peer):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.name_in_model, weight.loader = "weight", print
    peer.call(keep_strictly, bare_dump({"weight": weight, "view": weight.data[1:]}))
    peer.call(fill, "weight", 2)
    assert (values_in(weight), mp.is_pooled(weight), mp.stats().fallback_reasons) == ([2], False, {"bare_dump": 1})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bare_dump_of_the_rarer_kinds_names_only_torch():
    tensors = [torch.ones(0), torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2).untyped_storage()]
    empty, sparse, meta, storage = Strict(io.BytesIO(bare_dump(tensors))).load()
    assert (empty.shape, sparse.to_dense().trace(), meta.is_meta, storage.nbytes()) == ((0,), 2, True, 8)


def test_bare_dump_keeps_the_values_of_a_conjugate_view():
    assert pickle.loads(bare_dump(torch.tensor([1j]).conj())).tolist() == [-1j]


def test_bare_dump_of_a_pooled_tensor_shares_it():
    tensor = mp.empty(3)
    assert pickle.loads(bare_dump(tensor)).is_set_to(tensor)
    assert (mp.is_pooled(tensor), mp.stats().fallbacks) == (True, 0)


def test_tensors_are_sent_and_received_inside_a_compiled_function():
    program = """
        import multiprocessing, torch, warnings, zerolink_mp as mp
        warnings.simplefilter("ignore")
        pipes, queues = [multiprocessing.Pipe(), mp.Pipe()], [mp.Queue(), mp.SimpleQueue()]
        for put, get in [(a.send, b.recv) for a, b in pipes] + [(queue.put, queue.get) for queue in queues]:
            def step(x):
                put([(x * 2).conj(), (x * 2).conj().imag, x.real + 1])
                return sum(get())

            torch.compiler.reset()
            print(torch.compile(step, backend="eager")(torch.tensor([1 + 2j])).item())
    """
    assert run_script(program).split() == ["-4j"] * 4
