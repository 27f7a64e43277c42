"""`python -m gymreplay` is the `gymreplay` command."""

from gymreplay._cli import main

if __name__ == "__main__":
    main()
