"""Reads GGUF, llama.cpp's file format. Nothing here imports torch, so both processes can use it.

`header.py` parses one file, and `parts.py` joins the files of a split model. The front end builds a tokenizer
from the header with `tokenizer.py`. The engine reads the tensors, in `engine/loading/gguf_checkpoint.py`.
"""
