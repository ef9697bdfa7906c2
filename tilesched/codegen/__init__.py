"""From thread programs to cubins: TIRx, CUDA, NVRTC, and the cache of the results."""
