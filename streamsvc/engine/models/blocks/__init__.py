"""The layers that architectures share. Each holds its weights, and calls `Ops` to apply them."""
