"""Python runs this first in each process that the tests start. It saves a fifth of a short job's time."""

import atexit
import gc
import os

gc.set_threshold(200_000)  # importing torch makes many objects, and no garbage
if "TEST_WHOLE_EXITS" not in os.environ:  # the newest Triton reports frozen objects as leaks, on stderr
    atexit.register(gc.freeze)
