"""Plants causes of slowness in many real jobs, and scores the report on them."""
