"""The rows, by subject. Each module imports its peers inside its functions, so that listing the rows is quick."""
