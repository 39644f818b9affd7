"""`python -m memmapdict`."""

from memmapdict.cli import main

if __name__ == "__main__":
    main(prog_name="memmapdict")
