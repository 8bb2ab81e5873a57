"""The entry point of the ``zerolink`` command. It lies outside the package, because importing that imports torch.

``zerolink run`` only starts another interpreter, so it would add seconds to the program's start for nothing.
"""

import importlib.util
import sys


def main() -> int:
    if sys.argv[1:2] == ["run"] and (spec := importlib.util.find_spec("zerolink_mp")) is not None:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # its modules load, and its __init__ never runs
    from zerolink_mp import _cli

    return _cli.main()
