"""For each model format: a reader, a builder of its `Graph`, its operators' rules, a writer."""
