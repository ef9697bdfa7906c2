"""From a scheduled program to the program of one thread. `passes.py` has the order."""
