"""Entry point of `python -m mmsmile`."""

from mmsmile.cli import main

raise SystemExit(main())
