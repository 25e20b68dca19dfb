"""Shows a dump as terminal text, as an HTML page or as a Graphviz graph."""
