"""The folder that ``install()`` puts on PYTHONPATH."""
