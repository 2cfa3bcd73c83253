"""`mmsmile test`, where MMDetection's users expect it."""

import sys

from mmsmile.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
