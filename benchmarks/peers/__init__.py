"""The other contestants, each used in the fastest way that still does the work.

They are spared what they cannot do: faster-fifo and iceoryx2 carry raw bytes, with no shape or dtype, and no
peer's receiver builds a tensor.
"""
