"""A program that uses most of the package and checks its own results. It prints what it saw as JSON.

Its argument is Python code that changes torch before the package is imported.
"""

import contextlib
import io
import json
import sys
import warnings

import torch

exec(sys.argv[1])

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    import zerolink_mp as mp
    from zerolink_mp._cli import main

    mp.set_start_method("fork")
    queue = mp.Queue()

    def sent(item):
        queue.put(item)
        return queue.get(timeout=60)

    def add_one():
        queue.get(timeout=60).add_(1)

    child = mp.get_context("fork").Process(target=add_one)
    child.start()
    queue.put(alone := torch.zeros(4))
    child.join()
    assert alone.tolist() == [1] * 4

    view = (viewed := torch.zeros(4))[1:]
    sent(viewed).add_(2)
    assert view.tolist() == [2] * 3

    if mp.is_pooled(alone):  # torch's own way loses the flag
        assert sent(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]
    assert sent(mp.share(torch.eye(2).to_sparse())).to_dense().tolist() == [[1, 0], [0, 1]]
    assert mp.empty_like(mp.empty(2, 3)).resize_(3, 2).is_shared()
    if mp.is_pooled(alone):  # torch's own way crashes
        row = [mp.empty(4).fill_(1) for _ in range(3)]
        with contextlib.suppress(RuntimeError):
            row[1].resize_(100)
        row[1].fill_(2)
        assert row[0].tolist() == row[2].tolist() == [1] * 4
    with mp.use_pool():
        born = torch.ones(4096)
    assert mp.is_pooled(born) != ("use_pool_unavailable" in mp.stats().fallback_reasons) or not mp.stats().limit_bytes
    assert sent(born).sum() == 4096
    assert sent(mp.SharedList(["a", torch.ones(1)]))[0] == "a"

    loader = torch.utils.data.DataLoader(torch.arange(8).view(4, 2), 2, num_workers=1, worker_init_fn=mp.worker_init_fn)
    batches = list(loader)
    assert torch.cat(batches).flatten().tolist() == list(range(8))

    if type(queue).__module__.startswith("zerolink_mp._channels"):
        with mp.publish(sys.argv[2], {"weight": torch.ones(2), "activation": add_one}):
            assert mp.attach(sys.argv[2])["weight"].tolist() == [1, 1]

    from zerolink_mp._compat import probe

    if mp.stats().limit_bytes:
        probe.table(), probe.table()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", "--json", "torch-internals"])

report = {
    "warnings": [str(warning.message) for warning in caught if "zerolink_mp" in str(warning.message)],
    "pooled": {"alone": mp.is_pooled(alone), "viewed": mp.is_pooled(viewed), "batch": mp.is_pooled(batches[0])},
    "doctor": json.loads(output.getvalue())["checks"]["torch-internals"] | {"exit": status},
}
print(json.dumps(report))
