"""A result as text, HTML, SVG or a plotly figure."""
