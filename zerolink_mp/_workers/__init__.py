"""The process pool, and the contexts, which make both it and the queues."""
