"""`Tensor`, and what the whole package shares: dtypes, sizes, modes and copying."""
