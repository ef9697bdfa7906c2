"""What every target has: ordinary loads, stores and arithmetic."""
