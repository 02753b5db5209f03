"""The backends, which take a prompt's token ids from the pipeline and return generated ids.

Start with `interface.py`. It has two implementations: `local/` runs our own engine in a child process, and
`upstream/` relays to another inference server. Nothing here imports torch.
"""
