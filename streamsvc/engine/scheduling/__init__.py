"""Decides which tokens each step computes, and which pages hold them. No tensors."""
