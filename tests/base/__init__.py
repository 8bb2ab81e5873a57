"""Tests of zerolink_mp._base."""
