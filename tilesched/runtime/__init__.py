"""Running kernels. Needs only NumPy, `ml_dtypes` and `cuda-bindings`."""
