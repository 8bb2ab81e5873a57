"""Tests of zerolink_mp._data."""
