"""What only chains of matmuls need, as in attention: their operands, packed rows and crossed sums."""
