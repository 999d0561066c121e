import sys

from sennit.cli import main

sys.exit(main())
