"""From records to jobs and totals."""
