"""Tests of zerolink_mp._codec."""
