"""Tests of zerolink_mp._workers."""
