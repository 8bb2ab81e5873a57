"""Tests of zerolink_mp._sharing."""
