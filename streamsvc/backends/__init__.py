"""What turns ids into ids for the pipeline: our own engine's process, or another server. No tensors."""
