"""`mmsmile train`, where MMDetection's users expect it."""

import sys

from mmsmile.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
