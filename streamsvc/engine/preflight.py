"""`python -m streamsvc.engine.preflight MODEL_PATH OPTIONS_JSON` prints why a model can't run, if it can't.

The front end runs it before it downloads gigabytes of weights. It is a process of its own because it
needs torch, which the front end never imports.
"""

import sys
from pathlib import Path

import msgspec

from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.startup import check_runnable
from streamsvc.protocol.errors import LoadError

if __name__ == "__main__":
    path, options = sys.argv[1:]
    try:
        check_runnable(Path(path), msgspec.json.decode(options, type=EngineOptions))
    except LoadError as error:
        print(error)
