"""What a client may use. Each is far above real use, and docs/operations.md has them in a table."""

REQUEST_BYTES = 16 * 2**20  # of a body or a frame
DEPTH = 100  # well within what a recursive template can take
MESSAGES = 10_000
TOOLS = 2048
SCHEMA_BYTES = 2**20
STOP_STRINGS = 64
STOP_LENGTH = 1000
ID_LENGTH = 256
COUNTED_TOKENS = 2**20  # or the window if that is more. Tokenizing takes a hundred times a text's memory.

CONNECTIONS = 8192
REQUESTS_A_CONNECTION = 1024
QUEUE = 2048
UNREAD_TOKENS = 2**15  # of a request, beyond its socket's buffers. Each logprob counts as one more.

IDLE_SECONDS = 120.0  # before an HTTP request begins
SENDING_SECONDS = 60.0  # from its first byte to its last
STALLED_SECONDS = 600  # in which a client takes none of its output
