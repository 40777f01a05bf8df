"""Quantized weights as plain tensors, their *parts*, with the `Format` that makes a weight of them again.

The modules for bitsandbytes import that library, and so are loaded on demand.
"""
