import sys

from rnn.cli import main

sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
sys.exit(main())
