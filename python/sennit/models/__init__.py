"""The built-in models, which use the same public API as anyone's."""
