"""Outside programs that some tests drive."""

import os
import shutil

import pytest


def need(program):
    """Its path. Without it a test is skipped, or fails where STREAMSVC_SKIP_NOTHING is set, as in CI."""
    path = shutil.which(program, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if path is None:
        (pytest.fail if os.environ.get("STREAMSVC_SKIP_NOTHING") else pytest.skip)(
            f"{program} is not installed"
        )
    return path
