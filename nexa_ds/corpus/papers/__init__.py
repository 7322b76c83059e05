"""Readers that turn a paper into Markdown-like text: headings with #, formulas and scripts in LaTeX."""
