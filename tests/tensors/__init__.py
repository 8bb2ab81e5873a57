"""Tests of zerolink_mp._tensors."""
