"""JSON Schema, read once into typed shapes from which grammars and parsers follow."""
