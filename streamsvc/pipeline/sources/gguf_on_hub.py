"""A GGUF model on the hub. At first only its header is downloaded, as a file of its own.

That is all that `ChatCodec` and --upstream need, and it shows whether the engine can run the model before a
long download.
"""

import glob
import logging
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from streamsvc.gguf.header import HeaderCutOff, parse_header
from streamsvc.gguf.parts import part_names
from streamsvc.pipeline.sources import hub
from streamsvc.pipeline.sources.gguf_file import GgufSource
from streamsvc.pipeline.sources.gguf_tags import choose_file
from streamsvc.protocol.errors import LoadError

log = logging.getLogger(__name__)

_FIRST_ATTEMPT_BYTES = 2**16  # a header doesn't state its size, so parsing is tried each time this doubles


class HubGgufSource(GgufSource):
    def __init__(self, listing: hub.Listing, tag: str) -> None:
        self._repository = listing.repository
        where = f"the cache of {self._repository}" if listing.is_from_cache else self._repository
        self._parts = part_names(choose_file(where, listing.commits, tag))
        if missing := [part for part in self._parts if part not in listing.commits]:
            raise LoadError(f"{where} lacks the part {missing[0]}")
        self._commit = listing.commits[self._parts[0]]
        self._snapshot = hub.snapshots_folder(self._repository) / self._commit
        if not tag:
            log.info("Using %s. To choose another, write %s:TAG", self._parts[0], self._repository)
        folder = self._snapshot if self.has_weights() else self._fetch_headers()
        super().__init__(folder / self._parts[0])

    def has_weights(self) -> bool:
        return all((self._snapshot / part).exists() for part in self._parts)

    def fetch_weights(self) -> None:
        log.info("Downloading %s from %s", ", ".join(self._parts), self._repository)
        patterns = list(map(glob.escape, self._parts))
        hub.download(self._repository, patterns, revision=self._commit, show_progress=True)
        if not self.has_weights():  # offline, the hub's client returns whatever it has
            raise LoadError(f"the hub did not supply {self._parts[0]} of {self._repository}")
        self.path = self._snapshot / self._parts[0]

    def _fetch_headers(self) -> Path:
        """Returns the folder that has them, under the names of their parts."""
        folder = hub.headers_folder(self._repository) / self._commit
        for part in self._parts:
            if not (folder / part).exists():
                _write_atomically(folder / part, self._download_header(part))
        return folder

    def _download_header(self, part: str) -> bytearray:
        name = Path(self._repository, part)
        start = bytearray()
        next_attempt = _FIRST_ATTEMPT_BYTES
        with closing(hub.stream(self._repository, part, self._commit)) as chunks:
            for chunk in chunks:
                start += chunk
                if len(start) >= next_attempt:
                    next_attempt = 2 * len(start)
                    with suppress(HeaderCutOff):
                        return start[: parse_header(start, name).size]
        return start[: parse_header(start, name).size]


def _write_atomically(file: Path, data: bytearray) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as unfinished:
            unfinished.write(data)
        Path(unfinished.name).replace(file)
    except OSError as error:
        raise LoadError(f"can't save the header of {file.name}: {error}") from None
