"""The input of a layer whose groups are scattered."""
