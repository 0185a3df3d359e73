"""Python runs this first in each process that a test starts, since its folder is on the path.

Garbage collection takes 4 of the 9 seconds in which the libraries are imported, and finds nothing.
"""

import atexit
import gc
import re

gc.set_threshold(100_000, 50)
atexit.register(gc.freeze)

# Loading one model compiles more patterns than Python keeps.
re._MAXCACHE = 10_000
