"""The work that is timed, written once for every contestant.

A workload takes a transport, an effort and its row's parameters, and returns its figures by name. These modules
are imported as the top-level package ``workloads``, in processes that may have to stay free of zerolink_mp, so
they import only each other, torch and the standard library.
"""
