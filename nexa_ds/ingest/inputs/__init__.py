"""Find the input files, and the domain and split of each."""
