"""Messages to ids, and ids to frames. No I/O and no tensors."""
