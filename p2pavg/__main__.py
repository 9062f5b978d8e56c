import sys

from p2pavg.cli import main

if __name__ == "__main__":
    sys.exit(main())
