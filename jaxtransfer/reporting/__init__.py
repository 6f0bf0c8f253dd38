"""The report: its sections, its tables and its HTML page."""
