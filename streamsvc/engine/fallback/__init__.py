"""The general path: transformers' own model code, under our scheduler, sampler and constraints."""
