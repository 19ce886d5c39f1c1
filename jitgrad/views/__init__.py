"""Programs as web pages and graphs, for notebooks. Pygments and Graphviz are imported when a view is made."""
