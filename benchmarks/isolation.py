"""A private network namespace for Ray, which calls cloud metadata addresses even with usage statistics off."""

import subprocess

_WITH_LOOPBACK = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def offline_launcher() -> tuple[str, ...] | None:
    """A command prefix that runs a program with loopback as its only network, or None if there is none here."""
    for unshare in (("unshare", "--net"), ("unshare", "--map-root-user", "--net")):
        launcher = (*unshare, *_WITH_LOOPBACK)
        try:
            subprocess.run([*launcher, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return launcher
    return None
