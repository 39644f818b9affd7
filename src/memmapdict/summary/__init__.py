"""Statistics of leaves, in one pass and in bounded memory."""
