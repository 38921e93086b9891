import sys

from opvet._cli.main import main

sys.exit(main())
