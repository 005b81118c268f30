"""The ways of scoring: listed pairs, all against all, identification and IJB."""
