"""Jobs and totals in the report model, and as rows for programs."""
