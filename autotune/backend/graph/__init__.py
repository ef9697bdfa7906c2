"""A captured graph as tensor expressions, and its division into operators."""
