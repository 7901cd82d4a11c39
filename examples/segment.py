"""Train a sparse U-Net to label the points of scans, score it, and label other scans with it.

python examples/segment.py
python examples/segment.py --train TRAIN --val VAL --classes other=1 ground=2 vegetation=3,4,5
python examples/segment.py --predict SCANS --checkpoint runs/segment/checkpoint.pt
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from segmentation import commands
from segmentation.options import parse_options
from segmentation.processes import Processes


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, arguments)
    try:
        with Processes(options.device) as processes:
            (commands.predict if options.predict else commands.train)(options, processes)
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted" if options.predict else "interrupted; add --resume to go on")


if __name__ == "__main__":
    main()
