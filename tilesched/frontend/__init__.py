"""From a TVM tensor-expression graph to an `Operator`."""
