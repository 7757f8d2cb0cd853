import sys

from _devguard.cli import main

sys.exit(main())
