"""`python -m funnet` is the `funnet` command."""

from funnet.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
