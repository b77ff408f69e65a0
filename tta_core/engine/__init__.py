"""The fast path beneath every method: precision, memory layout, lean layers and CUDA graphs."""
