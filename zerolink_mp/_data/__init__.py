"""Loading data: our DataLoader, the hook for torch's own, CachedDataset and SharedList."""
