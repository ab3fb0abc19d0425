"""``python -m credalpc``."""

from credalpc.cli.main import main

if __name__ == "__main__":
    main()
