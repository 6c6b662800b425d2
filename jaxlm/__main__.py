"""`python -m jaxlm COMMAND`, the same as `jaxlm COMMAND`."""

import sys

from jaxlm.main import run_command

sys.exit(run_command())
