"""The OpInfos that are compared with eager PyTorch in part only, each with the reason."""

UNDEFINED_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
"""Their results are uninitialised memory, so all but the values is compared."""
