"""The tasks that models are scored on: listed pairs, all against all, identification and IJB."""
