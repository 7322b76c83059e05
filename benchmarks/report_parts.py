"""`report_parts.py PART FOLDER CORPUS` runs one part of the GPU report, and prints its section."""

import sys
from pathlib import Path

import report_checks
import report_timings

if __name__ == "__main__":
    part, folder, corpus = sys.argv[1:]
    getattr(report_checks if hasattr(report_checks, part) else report_timings, part)(Path(folder), Path(corpus))
