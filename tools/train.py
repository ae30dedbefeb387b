"""The same as ``noisy-det train``."""

import sys

from noisy_det.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
