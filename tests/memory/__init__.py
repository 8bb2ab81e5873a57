"""Tests of zerolink_mp._memory."""
