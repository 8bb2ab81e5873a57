"""Tests of zerolink_mp._channels."""
