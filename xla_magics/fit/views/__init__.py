"""A fit's result as text, HTML and charts."""
