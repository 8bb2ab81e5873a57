"""Tests of zerolink_mp._cli."""
