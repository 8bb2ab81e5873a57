"""Take one measurement. ``process.py`` runs this file by its path, with a JSON request as the argument.

Importing zerolink_mp changes how torch pickles tensors, so nothing here may be reached through the package. Run by
path, the script sees the ``workloads`` directory beside it as a top-level package.
"""

import contextlib
import json
import os
import resource
import sys
from pkgutil import resolve_name
from typing import Any


def _allow_all_descriptors() -> None:
    """Torch holds descriptors for each tensor in flight, and should not lose to a low default limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def main(request: dict[str, Any]) -> None:
    # Replies get a descriptor of their own, so that a library's prints cannot be mistaken for one.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _allow_all_descriptors()
    sys.path.extend(request["import_paths"])
    workload = resolve_name(request["workload"])
    transport_type = resolve_name(request["transport"])
    refusal_type = resolve_name("workloads.transports:UnfairMeasurementError")
    effort = resolve_name("workloads.timing:Effort")(request["quick"])

    print("ready", file=replies, flush=True)
    if not sys.stdin.readline():
        return
    try:
        with contextlib.closing(transport_type()) as transport:
            reply = {"figures": workload(transport, effort, **request["parameters"])}
            transport.audit_run()
    except refusal_type as refusal:
        reply = {"refusal": str(refusal)}
    print(json.dumps(reply), file=replies, flush=True)
    # Unloading torch takes as long as a measurement, and the caller removes this process's temporary directory.
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
