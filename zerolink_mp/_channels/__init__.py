"""Queues whose messages, or whose tickets, are in the pool."""
