"""The playground's files."""

from importlib.resources import files

from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport.http import Response

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_HEADERS = {
    # Should text ever be inserted as HTML, it still could not run or load anything.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def static_file(name: str) -> Response:
    for file in (files(__package__) / "static").iterdir():  # a request's path never reaches the file system
        if file.name == name and (kind := _TYPES.get(name.rpartition(".")[2])):
            return Response(200, file.read_bytes(), _HEADERS | {"content-type": f"{kind}; charset=utf-8"})
    raise RequestError("no such file", code="not_found", status=404)
