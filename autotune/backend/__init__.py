"""The `torch.compile` backend. Only building kernels needs TVM, NVRTC and XGBoost. See `docs/compile.md`."""
