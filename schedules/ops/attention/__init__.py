"""The declarations of attention: dense, against a KV cache, and over packed sequences."""
