"""--time_budget: from a time, and the flags that were given, to all the flags of a run."""
