"""A job's record: its fields, its warnings, and how it is written to the accounting directory."""
