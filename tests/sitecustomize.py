"""Python runs this first in each process that the tests start. It saves a fifth of a short job's time."""

import atexit
import gc

gc.set_threshold(200_000)  # importing torch makes many objects, and no garbage
atexit.register(gc.freeze)
