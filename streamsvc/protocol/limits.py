"""What a client may use. Each is far above real use, and docs/operations.md has them in a table."""

REQUEST_BYTES = 16 * 2**20  # of a body or a frame
PUNCTUATION = 2**20  # commas and opening brackets in JSON: a quick bound on its values, and so on its cost
HEADER_BYTES = 2**16
DEPTH = 100  # well within what a recursive template can take
MESSAGES = 10_000
ITEMS = 30_000  # in the Responses API, where a message may be three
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

LANES = 32  # named ones, on a connection to the Responses API
RUNNING_RESPONSES = 16
OPEN_RESPONSES = 128
TURN_BYTES = 512 * 2**20  # held for `previous_response_id`
TURN_BYTES_A_CONNECTION = 64 * 2**20
TURN_SECONDS = 3600.0  # for those that came by POST

IDLE_SECONDS = 120.0  # before an HTTP request begins
SENDING_SECONDS = 60.0  # from its first byte to its last
STALLED_SECONDS = 600  # in which a client takes none of its output
