"""The fallback path: transformers' own model code, under our scheduler, sampler and grammars."""
