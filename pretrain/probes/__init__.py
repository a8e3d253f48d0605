"""Small labelled tasks that are scored on the frozen encoder. Each kind has a module here."""
