"""Who holds each page of the KV cache, and which pages can serve a later prompt.

A page is free, held by one or more sequences, or idle: held by none but still findable by its
digest. Idle pages are reused last, the longest idle first.
"""

from array import array
from collections import OrderedDict
from hashlib import blake2b

SPARE_PAGE = 0  # never handed out: the padding rows of a batch write here


def digest(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and all before them. Cryptographic, since prompts are untrusted."""
    return blake2b(previous + array("I", tokens).tobytes(), digest_size=16).digest()


def root_digest(salt: str | None) -> bytes:
    """Stands before a first page. It is hashed apart from pages, so that no salt can spell a prefix."""
    return blake2b((salt or "").encode(), digest_size=16, person=b"salt").digest()


class Pages:
    def __init__(self, count: int) -> None:
        self._free = list(range(count - 1, SPARE_PAGE, -1))
        self._holders = [0] * count
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def use(self) -> float:
        """The share of pages that are held."""
        return 1 - self.available / (len(self._holders) - 1)

    def find(self, digests: list[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        found = []
        for name in digests:
            if name not in self._page_of:
                break
            found.append(self._page_of[name])
        return found

    def count_idle(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, name: bytes) -> None:
        if self._page_of.setdefault(name, page) == page:
            self._digest_of[page] = name

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix outlives its continuation, which is useless without it
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._free.append(page)
