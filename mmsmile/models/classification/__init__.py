"""Few-shot classification: Relation Net and SoSN, with or without ArL."""
