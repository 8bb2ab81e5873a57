"""Workloads beyond those of ``python -m zerolink_mp bench``, built on its ``workloads`` package."""
