"""Whole models under `torch.compile`: the tilesched backend against eager PyTorch and Inductor."""
