"""Finding the files of an accounting directory, and decoding their records."""
