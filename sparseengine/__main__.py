"""`python -m sparseengine` is the `sparseengine` command."""

from ._cli import main

if __name__ == "__main__":
    main()
