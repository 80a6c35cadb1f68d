"""Render documents and figures as HTML, Markdown, SVG and CSV, in an output directory."""
