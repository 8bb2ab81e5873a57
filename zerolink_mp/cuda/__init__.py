"""CUDA tensors in pooled device memory. Importing this package makes no CUDA call."""
