"""Results for people to read: the HTML page, CSV tables, plots and progress lines."""
