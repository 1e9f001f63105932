"""The formats of data files. Each gives rows of the plain values that JSON has."""
