"""What a node keeps on disk while jobs run, and how root reads and writes it safely."""
