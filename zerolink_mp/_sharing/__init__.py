"""The public calls that put things in the pool, and those that control it."""
