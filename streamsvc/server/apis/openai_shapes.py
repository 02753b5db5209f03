"""The shapes that OpenAI's APIs share. Its error body is also that of our own HTTP routes."""

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Candidate, Token
from streamsvc.protocol.request import Json


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def token_logprobs(tokens: list[Token]) -> list[Json]:
    return [_logprob(token) | {"top_logprobs": list(map(_logprob, token.top))} for token in tokens]


def _logprob(token: Candidate) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": token.bytes}
