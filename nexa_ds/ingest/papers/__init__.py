"""Read the text of a paper: PDF, JATS, LaTeX, HTML or a notebook."""
