"""Ways to get objects to other processes: queues, and the contexts that make them."""
