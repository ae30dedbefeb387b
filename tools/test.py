"""The same as ``noisy-det test``."""

import sys

from noisy_det.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
