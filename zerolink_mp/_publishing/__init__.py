"""Sharing by name: `names` finds a publication, `snapshot` writes and reads it, and `private` isolates a reader."""

from .calls import Publication, attach, publish

__all__ = ["Publication", "attach", "publish"]
