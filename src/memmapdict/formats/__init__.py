"""Other people's files. A module for each format lists what a file holds; the rest maps or copies that."""
