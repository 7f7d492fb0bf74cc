"""Reports on the records: one job, or totals. The hooks import none of this."""
