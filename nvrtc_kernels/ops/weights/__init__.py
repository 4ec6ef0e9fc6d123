"""Low-bit weights: packing, unpacking, quantising and dequantising them."""
