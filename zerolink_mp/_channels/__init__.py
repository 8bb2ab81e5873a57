"""Queues, topics, pipes, locks, events and shared values, all kept in the pool."""
