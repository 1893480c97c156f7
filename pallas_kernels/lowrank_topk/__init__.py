"""Selection of the best runs of keys from low-rank scores: one file per backend."""
