"""Tests of zerolink_mp._memory.locker. They are not isolated, since that would make each locker our child."""
