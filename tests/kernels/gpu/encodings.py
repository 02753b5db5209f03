"""Encodings that between them have every feature that the Triton kernels must unpack."""

from streamsvc_kernels.encoding import Encoding

ENCODINGS = {
    "Q8_0": Encoding(8, 32, zero=128),
    "Q5_1": Encoding(5, 32, offset_type="float16"),
    "Q4_K": Encoding(4, 256, offset_type="float16", group=32),
    "Q6_K": Encoding(6, 256, zero=32, group=16),
    "IQ4_XS": Encoding(4, 256, "iq4_nl", group=32),
    "MXFP4": Encoding(4, 32, "e2m1", scale_type="bfloat16"),
    "GPTQ": Encoding(4, 128, zero=8, offset_type="float32"),
    "FP8": Encoding(8, 128, "e4m3", scale_type="float32"),
}
