import sys

from _devguard.commands.main import main

sys.exit(main())
