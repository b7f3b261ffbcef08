"""Views of a report. They know only `result` and `row`."""
