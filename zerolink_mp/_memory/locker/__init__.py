"""A small process that keeps a pool's file descriptors, so that they outlive the members that made them."""

from .client import Locker, LockerError

__all__ = ["Locker", "LockerError"]
