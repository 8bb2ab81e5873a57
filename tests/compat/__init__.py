"""Tests of zerolink_mp._compat."""
