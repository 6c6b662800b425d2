"""For the launchers, which count only failures without progress: the newest saved step of a run, or 0.

python -m jaxlm.cli.saved_step FLAGS_OF_THE_TRAINER
"""

import sys

from jaxlm.checkpoint.integrity import steps_in
from jaxlm.cli.flags import Parser, split_overrides
from jaxlm.cli.train import add_flags, run_folder

if __name__ == "__main__":
    parser = Parser()
    add_flags(parser)
    args = parser.parse_args(split_overrides(sys.argv[1:])[0])
    print(max(steps_in(run_folder(args) / "checkpoints"), default=0))
