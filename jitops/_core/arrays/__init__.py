"""The kinds of array, and their dtypes, layouts and memory. A new kind goes here."""
