"""`python -m tilesched`."""

import tilesched

if __name__ == "__main__":
    tilesched.main()
