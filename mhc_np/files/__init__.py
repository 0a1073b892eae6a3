"""Users' files: read lazily, checked against their headers first, and never unpickled."""
