"""Model families: a parameter table and segments each."""
