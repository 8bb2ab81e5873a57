"""A program's last line of output, which the runner reads."""

import json
import sys


def report(result, **seconds):
    """`result` is a list of numbers that both sides must agree on, or None if it differs from run to run."""
    pool = None
    if package := sys.modules.get("zerolink_mp"):
        import torch

        is_on = package.is_pooled(torch.ones(1).share_memory_())
        pool = {"is_on": is_on, "fallbacks": dict(package.stats().fallback_reasons)}
    # A child that was killed may have left half a line.
    print("\n" + json.dumps({"result": result, "seconds": seconds, "pool": pool}))
