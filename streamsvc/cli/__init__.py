"""The `streamsvc` command, and how its errors end it."""

import logging
import os
import sys
from importlib import import_module

from streamsvc.cli.options import parser
from streamsvc.protocol.errors import LoadError, RequestError


def _do_without_torch() -> None:
    """Only the engine's process needs it, but transformers loads it if it can: two seconds and 200 MB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main() -> None:
    args = parser().parse_args()
    _do_without_torch()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("streamsvc").setLevel(logging.INFO)
    try:
        import_module(f"streamsvc.cli.{args.command}").run(args)  # `chat` starts without the server's imports
    except BrokenPipeError:
        os._exit(141)  # as under `| head`: flushing at exit would fail again
    except (LoadError, RequestError, OSError) as error:
        sys.exit(f"streamsvc: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
