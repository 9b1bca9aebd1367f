"""Notes which process imported pyfuse, so that the kernels can tell a forked child even if they first load in it."""

import os

IMPORTER_PID = os.getpid()
