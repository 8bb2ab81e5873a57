"""Tensors as a kind for the codec, the `Device` interface, and the Device of the host."""
