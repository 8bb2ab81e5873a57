"""What a DataLoader uses: the worker hook, the route of its batches, and SharedList."""
