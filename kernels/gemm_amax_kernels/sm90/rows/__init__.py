"""The one pass over A: it quantizes, decodes or folds, and orders K, all at once."""
